package testenv

import (
	"crypto/rand"
	"strings"
)

// BucketName returns a new name that suits every object store.
func BucketName() string { return "couchflow-test-" + strings.ToLower(rand.Text()[:12]) }
