package terminal

// Styled is text with a color or a weight. [Writer.Printf] and [Table.Row] show the style where
// the terminal allows it. Anywhere else, a Styled prints as its text.
type Styled struct {
	text string
	code string
}

// String returns the text without its style.
func (s Styled) String() string { return s.text }

// Bold styles a heading.
func Bold(text string) Styled { return Styled{text, "1"} }

// Red styles a failure.
func Red(text string) Styled { return Styled{text, "31"} }

// Green styles a success.
func Green(text string) Styled { return Styled{text, "32"} }

// Yellow styles a warning.
func Yellow(text string) Styled { return Styled{text, "33"} }

// paint gives escaped text the style of the value that it came from.
func (w *Writer) paint(escaped string, value any) string {
	styled, ok := value.(Styled)
	if !ok || !w.hasColor {
		return escaped
	}
	return "\x1b[" + styled.code + "m" + escaped + "\x1b[0m"
}
