package fileblob

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"time"

	"github.com/couchflow/couchflow/blob"
	"github.com/couchflow/couchflow/internal/objects/blobkit"
)

// sidecarDir holds the sidecars. If it is lost, only metadata is lost.
const sidecarDir = ".couchflow-meta"

// A sidecar is a JSON file with an object's metadata. It cannot be replaced atomically with the
// object's file, so it has that file's size and modification time.
type sidecar struct {
	Size        int64             `json:"size"`
	Modified    time.Time         `json:"modified"`
	ContentType string            `json:"content_type"`
	Metadata    map[string]string `json:"metadata"`
	// Key is set if the file's name was truncated, and so does not give the key.
	Key string `json:"key,omitempty"`
}

func sidecarName(name string) string {
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s/%x/%x", sidecarDir, sum[:1], sum[1:])
}

// writeSidecar writes the sidecar for temp, which is about to become name.
func writeSidecar(root *os.Root, temp, name string, o blob.Object) error {
	var key string
	if name != o.Key && isTruncated(name) {
		key = o.Key
	}
	if len(o.Metadata) == 0 && key == "" {
		if err := root.Remove(sidecarName(name)); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	// The system's own modification time is too coarse to tell two quick writes apart.
	_ = root.Chtimes(temp, time.Time{}, time.Now())
	file, err := root.Stat(temp)
	if err != nil {
		return err
	}
	text, err := json.Marshal(sidecar{file.Size(), file.ModTime(), o.ContentType, blobkit.LowerNames(o.Metadata), key})
	if err != nil {
		return err
	}
	if err := root.MkdirAll(path.Dir(sidecarName(name)), 0o777); err != nil {
		return err
	}
	return root.WriteFile(sidecarName(name), text, 0o666)
}

func loadSidecar(root *os.Root, name string) (meta sidecar, ok bool) {
	text, err := root.ReadFile(sidecarName(name))
	if err == nil {
		err = json.Unmarshal(text, &meta)
	}
	return meta, err == nil
}

// describeFile describes a file. It ignores a sidecar that belongs to another version of the file.
func describeFile(root *os.Root, name string, file fs.FileInfo) blob.Info {
	meta, ok := loadSidecar(root, name)
	if !ok || meta.Size != file.Size() || !meta.Modified.Equal(file.ModTime()) {
		return blob.Info{Size: file.Size()}
	}
	return blob.Info{Size: meta.Size, ContentType: meta.ContentType, Metadata: meta.Metadata}
}
