package worker

import (
	"context"
	"errors"
)

// Check tests every enabled job, and writes nothing.
func Check(ctx context.Context, cfg Config) error {
	cfg.NoCreate = true
	w, err := Open(ctx, cfg)
	if err != nil {
		return err
	}
	return errors.Join(cfg.requireWork(w.file), w.manager.Check(ctx), w.Close())
}
