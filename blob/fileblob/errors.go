package fileblob

import (
	"errors"
	"fmt"
	"io/fs"
	"syscall"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// rootError classifies a failure that any key would meet. A full disk is
// transient, so the pipeline goes on once there is room.
func rootError(err error) error {
	_, fromSystem := errors.AsType[syscall.Errno](err)
	switch {
	case errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS):
		return couchflow.Fatal(&blob.Error{Reason: blob.ReasonAccessDenied, Err: err})
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR):
		return couchflow.Fatal(&blob.Error{Reason: blob.ReasonNoBucket, Err: err})
	case errors.Is(err, syscall.EXDEV):
		return blobkit.ConfigError(fmt.Errorf("the root must be all on one file system: %w", err))
	case !fromSystem || errors.Is(err, fs.ErrExist) || errors.Is(err, syscall.ELOOP) || errors.Is(err, syscall.ENAMETOOLONG):
		return blobkit.ConfigError(err)
	}
	return &blob.Error{Reason: blob.ReasonServerError, Err: err}
}

// fileError classifies the failure of one file. It rejects a key whose place is taken by a directory,
// or that the file system refuses.
func fileError(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, fs.ErrExist) || errors.Is(err, syscall.EISDIR) || errors.Is(err, syscall.ENAMETOOLONG) || errors.Is(err, syscall.EILSEQ) {
		return blobkit.RejectObject(err)
	}
	return rootError(err)
}
