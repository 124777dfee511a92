package errs

import (
	"context"
	"fmt"
	"slices"
)

// A Field is the Go name of a Config field. As an argument of [Errorf], it lets
// the message be shown with the field's config key instead.
type Field string

// A FormattedError remembers which of its arguments are names of fields.
type FormattedError struct {
	format string
	args   []any
	err    error
}

// Errorf is [fmt.Errorf] for a message whose arguments may be of type [Field].
func Errorf(format string, args ...any) error {
	return &FormattedError{format: format, args: args, err: fmt.Errorf(format, args...)}
}

func (e *FormattedError) Error() string { return e.err.Error() }

func (e *FormattedError) Unwrap() error { return e.err }

// Renamed returns the message with each field under the name that rename gives it.
func (e *FormattedError) Renamed(rename func(goName string) string) string {
	args := slices.Clone(e.args)
	for i, arg := range args {
		if field, isField := arg.(Field); isField {
			args[i] = rename(string(field))
		}
	}
	return fmt.Errorf(e.format, args...).Error()
}

type (
	keysKey  struct{}
	fieldKey struct{}
)

// WithSettingKeys returns a context in which [SettingName] gives config keys. The map is by Go name.
// For a component that is called [WithinField] a field, it is by "Field.GoName".
func WithSettingKeys(ctx context.Context, keys map[string]string) context.Context {
	return context.WithValue(ctx, keysKey{}, keys)
}

// WithinField returns a context for calling the component that is held in the given Go field.
// It tells apart two components of a job that have the same settings, such as two buckets.
func WithinField(ctx context.Context, field string) context.Context {
	return context.WithValue(ctx, fieldKey{}, field)
}

// SettingName returns the config key of the setting with the given Go name. It prefers the
// key of the component that [WithinField] has named. Without a key, it returns the Go name.
func SettingName(ctx context.Context, goName string) string {
	keys, _ := ctx.Value(keysKey{}).(map[string]string)
	if field, ok := ctx.Value(fieldKey{}).(string); ok {
		if key := keys[field+"."+goName]; key != "" {
			return key
		}
	}
	if key := keys[goName]; key != "" {
		return key
	}
	return goName
}

// ResetRemedy says what to do about a database that is not the one that its checkpoint was made for.
func ResetRemedy(ctx context.Context, hasManyOrigins bool) string {
	reset := "reset the checkpoint"
	if hasManyOrigins { // A plain reset would read all the databases again.
		reset = "reset this database alone (couchflow reset --origin NAME, or ResetOrigin)"
	}
	return reset + ", or let the job start over with " + SettingName(ctx, "WithStartOver")
}
