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

// notes is the folder of the files' metadata. Losing it loses nothing else.
const notes = ".couchflow-meta"

// A note cannot be replaced together with its file, so it says which one it is about.
type note struct {
	Size        int64             `json:"size"`
	Modified    time.Time         `json:"modified"`
	ContentType string            `json:"content_type"`
	Metadata    map[string]string `json:"metadata"`
	// Key is set if the file's name was cut short, and so does not give the key.
	Key string `json:"key,omitempty"`
}

func noteOf(name string) string {
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s/%x/%x", notes, sum[:1], sum[1:])
}

// writeNote describes temp, which is about to become name.
func writeNote(root *os.Root, temp, name string, o blob.Object) error {
	var key string
	if name != o.Key && isCut(name) {
		key = o.Key
	}
	if len(o.Metadata) == 0 && key == "" {
		if err := root.Remove(noteOf(name)); !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		return nil
	}
	// The system's own stamp is too coarse to tell two quick writes apart.
	_ = root.Chtimes(temp, time.Time{}, time.Now())
	file, err := root.Stat(temp)
	if err != nil {
		return err
	}
	text, err := json.Marshal(note{file.Size(), file.ModTime(), o.ContentType, blobkit.Lowered(o.Metadata), key})
	if err := errors.Join(err, root.MkdirAll(path.Dir(noteOf(name)), 0o777)); err != nil {
		return err
	}
	return root.WriteFile(noteOf(name), text, 0o666)
}

func loadNote(root *os.Root, name string) (n note, ok bool) {
	text, err := root.ReadFile(noteOf(name))
	if err == nil {
		err = json.Unmarshal(text, &n)
	}
	return n, err == nil
}

func readNote(root *os.Root, name string, file fs.FileInfo) blob.Info {
	n, ok := loadNote(root, name)
	if !ok || n.Size != file.Size() || !n.Modified.Equal(file.ModTime()) {
		return blob.Info{Size: file.Size()}
	}
	return blob.Info{Size: n.Size, ContentType: n.ContentType, Metadata: n.Metadata}
}
