package errs

import "context"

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
