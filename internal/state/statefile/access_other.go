//go:build !linux && !darwin

package statefile

// accessForWriting returns nil, since only a write would tell.
func accessForWriting(string) error { return nil }
