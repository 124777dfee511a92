package coltype

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"regexp"
	"time"
)

var (
	timestampSyntax = regexp.MustCompile(`^(\d{4}-\d\d-\d\d)(?:[Tt ](\d\d:\d\d)(:\d\d(?:\.\d{1,9})?)? ?([Zz]|([+-]\d\d)(?::?(\d\d))?)?)?$`)
	timeOfDaySyntax = regexp.MustCompile(`^([01]\d|2[0-3]):[0-5]\d(:[0-5]\d(\.\d{1,9})?)?$`)

	errNotISO = errors.New("the text is not a date such as 2026-03-01 or 2026-03-01T10:15:00Z")
)

// ParseTime reads an ISO 8601 date, with or without a time. No zone means UTC.
func ParseTime(text string) (time.Time, error) {
	match := timestampSyntax.FindStringSubmatch(text)
	if match == nil {
		return time.Time{}, errNotISO
	}
	date, clock, seconds, zoneHours, zoneMinutes := match[1], match[2], match[3], match[5], match[6]
	full := date + "T" + cmp.Or(clock, "00:00") + cmp.Or(seconds, ":00") + cmp.Or(zoneHours, "+00") + ":" + cmp.Or(zoneMinutes, "00")
	moment, err := time.Parse(time.RFC3339Nano, full)
	if err != nil || !InRange(moment) {
		return time.Time{}, errNotISO
	}
	return moment, nil
}

// HasOffset reports whether text has the form that [ParseTime] reads, and ends in Z or an offset.
func HasOffset(text string) bool {
	match := timestampSyntax.FindStringSubmatch(text)
	return match != nil && match[4] != ""
}

// InRange reports whether every database can store a time's year.
func InRange(moment time.Time) bool { return moment.UTC().Year() >= 1 && moment.UTC().Year() <= 9999 }

func (t *Type) convertTimestamp(value, text string) (string, error) {
	if value[0] != '"' {
		return "", fmt.Errorf("%w; from_epoch() converts a number to a date", mismatchError(value, "a date"))
	}
	moment, err := ParseTime(text)
	if err != nil {
		return "", err
	}
	moment = moment.UTC()
	if t.Kind == Timestamp {
		return moment.Format(t.Layout), t.checkFraction(moment)
	}
	if !moment.Truncate(24 * time.Hour).Equal(moment) {
		return "", errors.New("the value has a time of day; use to_date() to drop it")
	}
	return moment.Format(time.DateOnly), nil
}

func (t *Type) convertTimeOfDay(text string) (string, error) {
	if !timeOfDaySyntax.MatchString(text) {
		return "", errors.New("the value is not a time such as 10:15:00")
	}
	moment, _ := ParseTime("2000-01-01T" + text) // Its syntax is checked.
	return moment.Format("15:04:05.999999999"), t.checkFraction(moment)
}

func (t *Type) checkFraction(moment time.Time) error {
	if moment.Nanosecond()%int(math.Pow10(9-t.Scale)) != 0 {
		return fmt.Errorf("the column keeps %d digits of a second, and the time has more; use to_iso8601(,%[1]d) to drop them", t.Scale)
	}
	return nil
}
