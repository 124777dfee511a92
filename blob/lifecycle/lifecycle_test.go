package lifecycle_test

import (
	"fmt"
	"log"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/couchflow/couchflow/blob/lifecycle"
)

func Example() {
	rules, err := lifecycle.Rules{Prefix: "orders", DeleteAfter: 365}.GCS()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(strings.Join(strings.Fields(string(rules)), ""))
	// Output: {"rule":[{"action":{"type":"Delete"},"condition":{"age":365,"matchesPrefix":["orders/"]}}]}
}

func TestLifecycleForAzure(t *testing.T) {
	rules, err := lifecycle.Rules{Prefix: "orders", CoolAfter: 7, ArchiveAfter: 90}.Azure("lake")
	require.NoError(t, err)
	require.JSONEq(t, `{"rules": [{"name": "couchflow", "enabled": true, "type": "Lifecycle", "definition": {
		"filters": {"blobTypes": ["blockBlob"], "prefixMatch": ["lake/orders/"]},
		"actions": {"baseBlob": {"tierToCool": {"daysAfterModificationGreaterThan": 7}, "tierToArchive": {"daysAfterModificationGreaterThan": 90}}}}}]}`, string(rules))
}

func TestLifecycleThatS3WouldRefuseIsAnError(t *testing.T) {
	for l, want := range map[lifecycle.Rules]string{
		{}: "no step", {DeleteAfter: -1}: "positive", {ArchiveAfter: 90, DeleteAfter: 30}: "rise", {CoolAfter: 7}: "30 days", {CoolAfter: 30, ArchiveAfter: 45}: "30 days",
	} {
		_, err := l.S3()
		require.ErrorContains(t, err, want)
	}
}
