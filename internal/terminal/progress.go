package terminal

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/rivo/uniseg"
)

const (
	rateWindow        = 15 * time.Second // how far back the rate is measured
	plainLineInterval = 10 * time.Second
)

// Progress is how far some work has come.
type Progress struct {
	// Label names the work. A new label starts a new measure of the rate.
	Label string
	// Done and Total count the work. A Total of zero means that it is unknown.
	Done, Total int64
	// Note ends the line, if there is room.
	Note string
}

// A Bar shows progress on Stderr, with the rate and the time left. On a terminal it is one line
// that stays below all other output. Elsewhere it is a plain line every ten seconds.
//
// A Bar is not safe for concurrent use, and a Terminal shows one at a time.
type Bar struct {
	terminal    *Terminal
	label       string
	samples     []sample // oldest first, at least a second apart
	plainLineAt time.Time
}

type sample struct {
	at   time.Time
	done int64
}

// Bar returns a progress bar, which shows nothing until its first update.
func (t *Terminal) Bar() *Bar {
	return &Bar{terminal: t, plainLineAt: time.Now()}
}

// Update shows p. Call it a few times a second, also while the work stalls.
func (b *Bar) Update(p Progress) {
	rate := b.measure(p)
	stderr := b.terminal.Stderr
	if stderr.canRedraw {
		b.terminal.setBar(barLine(p, rate, stderr.width()-1)) // Some terminals wrap at the last column.
		return
	}
	if time.Since(b.plainLineAt) >= plainLineInterval {
		b.plainLineAt = time.Now()
		stderr.Printf("%s: %s\n", Line(p.Label), Line(figures(p, rate)))
	}
}

// Clear removes the bar from the screen. A later update shows it again.
func (b *Bar) Clear() {
	b.samples = nil
	b.terminal.setBar("")
}

// measure records p, and returns the recent rate per second, or 0 if that is not known yet.
func (b *Bar) measure(p Progress) float64 {
	now := time.Now()
	if len(b.samples) == 0 || p.Label != b.label || p.Done < b.samples[len(b.samples)-1].done {
		b.label = p.Label
		b.samples = []sample{{now, p.Done}}
	}
	if now.Sub(b.samples[len(b.samples)-1].at) >= time.Second {
		b.samples = append(b.samples, sample{now, p.Done})
	}
	for len(b.samples) > 2 && now.Sub(b.samples[0].at) > rateWindow {
		b.samples = b.samples[1:]
	}
	if len(b.samples) < 2 {
		return 0
	}
	oldest := b.samples[0]
	return float64(p.Done-oldest.done) / now.Sub(oldest.at).Seconds()
}

// barLine returns the line for a terminal. If columns are short, the drawn bar goes first.
func barLine(p Progress, rate float64, columns int) string {
	label := Shorten(p.Label, max(columns/3, 12))
	text := Line(figures(p, rate))
	length := min(columns-uniseg.StringWidth(label+" [] "+text), 20)
	if p.Total <= 0 || length < 5 {
		return Shorten(label+": "+text, columns)
	}
	filled := int(share(p) * float64(length))
	return fmt.Sprintf("%s [%s%s] %s", label, strings.Repeat("=", filled), strings.Repeat(" ", length-filled), text)
}

// figures returns text such as "25% 500 of 2,000, 100/s, 15s left".
func figures(p Progress, rate float64) string {
	text := Count(p.Done)
	if p.Total > 0 {
		text = fmt.Sprintf("%d%% %s of %s", int(100*share(p)), text, Count(max(p.Total, p.Done)))
	}
	if rate >= 0.5 {
		text += ", " + Count(int64(math.Round(rate))) + "/s"
	}
	if rate > 0 && p.Total > p.Done {
		text += ", " + timeLeft(float64(p.Total-p.Done)/rate) + " left"
	}
	if p.Note != "" {
		text += ", " + p.Note
	}
	return text
}

func share(p Progress) float64 {
	return min(max(float64(p.Done)/float64(p.Total), 0), 1)
}

func timeLeft(exactSeconds float64) string {
	seconds := int64(math.Ceil(exactSeconds))
	switch {
	case seconds < 60:
		return fmt.Sprintf("%ds", seconds)
	case seconds < 3600:
		return fmt.Sprintf("%dm%02ds", seconds/60, seconds%60)
	}
	return fmt.Sprintf("%dh%02dm", seconds/3600, seconds%3600/60)
}

// Count returns n with commas between its thousands.
func Count[N int | int64](n N) string {
	digits := strconv.FormatInt(int64(n), 10)
	for i := len(digits) - 3; i > 0 && digits[i-1] != '-'; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}
