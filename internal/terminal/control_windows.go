package terminal

import "golang.org/x/sys/windows"

// enableControlSequences asks a console to obey control sequences, and reports whether it will.
func enableControlSequences(fd int) bool {
	var mode uint32
	if err := windows.GetConsoleMode(windows.Handle(fd), &mode); err != nil {
		return false
	}
	return windows.SetConsoleMode(windows.Handle(fd), mode|windows.ENABLE_VIRTUAL_TERMINAL_PROCESSING) == nil
}
