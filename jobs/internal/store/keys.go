package store

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"unicode"

	"github.com/couchflow/couchflow/internal/state/statefile"
)

// KeyVariable is the environment variable that lists the encryption keys. Each is 32 bytes
// in base64, and commas separate them. The first key encrypts, and all of them decrypt.
const KeyVariable = "COUCHFLOW_STATE_KEY"

const keyBytes = 32

// parseKeys reads a list of keys. Its errors never show one.
func parseKeys(list string) ([]cipher.AEAD, error) {
	var keys []cipher.AEAD
	isSeparator := func(r rune) bool { return r == ',' || unicode.IsSpace(r) }
	for i, text := range strings.FieldsFunc(list, isSeparator) {
		secret, err := base64.StdEncoding.DecodeString(text)
		if err != nil || len(secret) != keyBytes {
			return nil, fmt.Errorf(`key %d is not 32 bytes in base64; make one with "openssl rand -base64 32"`, i+1)
		}
		block, err := aes.NewCipher(secret)
		if err != nil {
			return nil, err
		}
		key, err := cipher.NewGCMWithRandomNonce(block)
		if err != nil {
			return nil, err
		}
		keys = append(keys, key)
	}
	return keys, nil
}

func generateKey() string {
	secret := make([]byte, keyBytes)
	_, _ = rand.Read(secret) // Read never fails.
	return base64.StdEncoding.EncodeToString(secret)
}

// readKeyFile returns the keys in a file, or none if the file does not exist.
func readKeyFile(path string) ([]cipher.AEAD, error) {
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, fmt.Errorf("read the key file: %w", err)
	}
	keys, err := parseKeys(string(text))
	if err != nil {
		return nil, fmt.Errorf("the key file %s: %w", path, err)
	}
	return keys, nil
}

// createKeyFile durably writes a new key, which only the file's owner can read. It is called
// within a [Tx], so two processes cannot each create a key.
func createKeyFile(path string) ([]cipher.AEAD, error) {
	lock, err := statefile.Acquire(path)
	if err != nil {
		return nil, fmt.Errorf("create the key file %s: %w", path, err)
	}
	defer func() { _ = lock.Release() }()
	key := generateKey()
	err = lock.Replace(func(file io.Writer) error {
		_, err := io.WriteString(file, key+"\n")
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("create the key file %s: %w", path, err)
	}
	return parseKeys(key)
}
