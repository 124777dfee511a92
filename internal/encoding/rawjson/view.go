package rawjson

import "unsafe"

// TextOf returns data as a string without copying, so data must not change while the text is in use.
func TextOf(data []byte) string { return unsafe.String(unsafe.SliceData(data), len(data)) }

// BytesOf returns text as bytes without copying, so the result must never change. Appending to it copies.
func BytesOf(text string) []byte { return unsafe.Slice(unsafe.StringData(text), len(text)) }
