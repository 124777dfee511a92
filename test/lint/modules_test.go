package lint_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

// requirements returns the versions in the go.mod file of dir, by module path.
func requirements(t *testing.T, dir string) map[string]string {
	type goMod struct {
		Require []struct{ Path, Version string }
	}
	versions := map[string]string{}
	for _, required := range goJSON[goMod](t, dir, "mod", "edit", "-json")[0].Require {
		versions[required.Path] = required.Version
	}
	return versions
}

// The library requires the oldest versions that work. If a fake server raised one of
// them in the test module, the tests there would prove nothing about that version.
func TestBothModulesRequireTheSameVersions(t *testing.T) {
	library := requirements(t, root)
	for path, version := range requirements(t, root+"/test") {
		if want, ok := library[path]; ok {
			assert.Equal(t, want, version, "go.mod and test/go.mod must require the same version of %s", path)
		}
	}
}
