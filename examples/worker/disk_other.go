//go:build !linux && !darwin

package main

func diskPercent(string) (percent float64, known bool) { return 0, false }
