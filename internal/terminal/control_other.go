//go:build !windows

package terminal

// enableControlSequences reports true, because only Windows must be asked for them.
func enableControlSequences(int) bool { return true }
