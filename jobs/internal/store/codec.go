package store

import (
	"crypto/cipher"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/couchflow/couchflow/internal/encoding/wire"
)

// The format versions of a stored record.
const (
	plainVersion     = 1
	encryptedVersion = 2
)

var (
	// ErrNoKey reports a secret that cannot be saved, because there is no key to encrypt it with.
	ErrNoKey = errors.New("a secret cannot be saved without an encryption key; set " + KeyVariable +
		` to the output of "openssl rand -base64 32", the same on every replica, and restart them`)
	// ErrCannotDecrypt reports secrets that were encrypted with a key which this process lacks.
	ErrCannotDecrypt = errors.New("its secrets were encrypted with a key that this process does not have; add that key to " +
		KeyVariable + " or as a line of the key file, and restart the process, or else save the secrets again")
)

// A storedRecord is the stored form of a job document or of a saved input or output.
type storedRecord struct {
	Version int `json:"version"`
	// Body has masks in place of its secrets if the record is encrypted. A lost key
	// therefore costs only the secrets.
	Body json.RawMessage `json:"body"`
	// Encrypted is the whole body under AES-GCM, bound to the record's kind and ID.
	Encrypted []byte `json:"encrypted,omitempty"`
}

// A codec encodes and decodes records, and encrypts those that hold secrets.
type codec struct {
	maskSecrets func([]byte) ([]byte, bool)

	mu         sync.Mutex
	configured []cipher.AEAD
	keyFile    string // empty unless the state is a SQLite file
}

func newCodec(keyList string, maskSecrets func([]byte) ([]byte, bool)) (*codec, error) {
	keys, err := parseKeys(keyList)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", KeyVariable, err)
	}
	return &codec{maskSecrets: maskSecrets, configured: keys}, nil
}

// useKeyFileBeside keeps a key beside a SQLite file. A database in memory has an empty path,
// and gets a key that ends with the process, as the database does.
func (c *codec) useKeyFileBeside(sqlitePath string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if sqlitePath != "" {
		c.keyFile = sqlitePath + ".key"
	} else if len(c.configured) == 0 {
		c.configured, _ = parseKeys(generateKey()) // A generated key is valid.
	}
}

// keys returns the configured keys, and then those of the key file. The first one encrypts.
// It reads the file each time, since another process may have created it.
func (c *codec) keys(mayCreate bool) ([]cipher.AEAD, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.keyFile == "" {
		return c.configured, nil
	}
	fileKeys, err := readKeyFile(c.keyFile)
	if err != nil {
		return nil, err
	}
	if mayCreate && len(c.configured)+len(fileKeys) == 0 {
		return createKeyFile(c.keyFile)
	}
	return slices.Concat(c.configured, fileKeys), nil
}

func encodePlain(body []byte) (string, error) {
	text, err := wire.EncodeRecord(storedRecord{Version: plainVersion, Body: body})
	return string(text), err
}

// encode returns the stored form of a body, which is encrypted if it has secrets.
func (c *codec) encode(kind, id string, body []byte) (string, error) {
	masked, hasSecrets := c.maskSecrets(body)
	if !hasSecrets {
		return encodePlain(body)
	}
	keys, err := c.keys(true)
	if err != nil {
		return "", err
	}
	if len(keys) == 0 {
		return "", ErrNoKey
	}
	encrypted := keys[0].Seal(nil, nil, body, additionalData(kind, id))
	text, err := wire.EncodeRecord(storedRecord{Version: encryptedVersion, Body: masked, Encrypted: encrypted})
	return string(text), err
}

func (c *codec) decode(kind, id, text string) Record {
	body, _, err := c.decodeAndCheck(kind, id, text)
	if err != nil {
		err = fmt.Errorf("the stored %s %q: %w", kind, id, err)
	}
	return Record{ID: id, Body: body, Err: err}
}

// decodeAndCheck returns a record's body, and whether it has secrets that are not under the first key.
func (c *codec) decodeAndCheck(kind, id, text string) (body []byte, needsEncrypting bool, err error) {
	var stored storedRecord
	if err := wire.DecodeRecord([]byte(text), encryptedVersion, &stored); err != nil {
		return nil, false, err
	}
	if stored.Version == plainVersion {
		_, hasSecrets := c.maskSecrets(stored.Body)
		return stored.Body, hasSecrets, nil
	}
	keys, err := c.keys(false)
	if err != nil {
		return stored.Body, false, fmt.Errorf("%w: %w", err, ErrCannotDecrypt)
	}
	for i, key := range keys {
		if body, err := key.Open(nil, nil, stored.Encrypted, additionalData(kind, id)); err == nil {
			return body, i > 0, nil
		}
	}
	return stored.Body, false, ErrCannotDecrypt
}

func additionalData(kind, id string) []byte { return []byte(kind + "\x00" + id) }
