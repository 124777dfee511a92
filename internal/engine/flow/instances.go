package flow

import "context"

type instancesKey struct{}

// WithInstances returns the context for a write of a job with many origins. instances has the
// source's instance for each origin of the batch.
func WithInstances(ctx context.Context, instances map[string]string) context.Context {
	return context.WithValue(ctx, instancesKey{}, instances)
}

// Instances returns what was given to [WithInstances], or nil.
func Instances(ctx context.Context) map[string]string {
	instances, _ := ctx.Value(instancesKey{}).(map[string]string)
	return instances
}
