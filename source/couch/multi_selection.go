package couch

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/couchflow/couchflow"
	"github.com/couchflow/couchflow/internal/driverutil"
)

const (
	wildcards         = "*?["
	defaultName       = "_default"
	defaultCollection = defaultName + "." + defaultName
)

// What a name or a pattern can hold. The servers allow no other characters in a name.
var (
	databasePattern   = regexp.MustCompile(`^[\w$()+/*?\[\]^-]+$`)
	collectionPattern = regexp.MustCompile(`^[\w%*?\[\]^-]+(\.[\w%*?\[\]^-]+)?$`)
)

// A selection is the keyspaces that a [MultiSource] reads.
type selection struct {
	databases nameSet
	// collections are in the form "scope.collection". Without any, the default collection is read.
	collections nameSet
}

// newSelection returns the selection that c describes, and records each invalid entry in v.
func newSelection(c *MultiConfig, v *driverutil.Validator) *selection {
	for _, entry := range c.Databases {
		v.Refuse(!databasePattern.MatchString(entry) || !isWellFormed(entry), "Databases",
			"%q is neither the name of a database nor a pattern such as userdb-*; the wildcards are *, ? and [0-9a-f]", entry)
	}
	var collections []string
	for _, entry := range c.Collections {
		v.Refuse(!collectionPattern.MatchString(entry) || !isWellFormed(entry), "Collections",
			"%q is neither scope.collection nor a pattern such as sales.*; the wildcards are *, ? and [0-9a-f]", entry)
		if entry != "*" && !strings.Contains(entry, ".") {
			entry = defaultName + "." + entry
		}
		collections = append(collections, entry)
	}
	databases := c.Databases
	if len(databases) == 0 {
		databases = []string{c.Database}
	}
	return &selection{databases: newNameSet(databases), collections: newNameSet(collections)}
}

// has reports whether an origin is selected.
func (s *selection) has(origin string) bool {
	k := keyspaceOf(origin)
	collection := collectionOf(k)
	isCollectionSelected := s.collections.has(collection) || s.collections.isEmpty() && collection == defaultCollection
	return isCollectionSelected && s.databases.has(k.Database) && originOf(k.Database, collection) == origin
}

// names reports whether a selected origin was given without any pattern.
func (s *selection) names(origin string) bool {
	k := keyspaceOf(origin)
	return s.databases.names(k.Database) && (s.collections.isEmpty() || s.collections.names(collectionOf(k)))
}

// originOf returns the name of a keyspace. The collection is in the form "scope.collection".
func originOf(database, collection string) string {
	if collection == defaultCollection {
		return database
	}
	return database + "." + collection
}

// keyspaceOf is the reverse of [originOf].
func keyspaceOf(origin string) couchflow.Keyspace {
	database, rest, _ := strings.Cut(origin, ".")
	scope, collection, _ := strings.Cut(rest, ".")
	return couchflow.Keyspace{Database: database, Scope: scope, Collection: collection}
}

// collectionOf returns a keyspace's collection in the form "scope.collection".
func collectionOf(k couchflow.Keyspace) string {
	if k.Collection == "" {
		return defaultCollection
	}
	return k.Scope + "." + k.Collection
}

// A nameSet has plain names and patterns, each sorted.
type nameSet struct{ plain, patterns []string }

func newNameSet(entries []string) nameSet {
	var set nameSet
	for _, entry := range slices.Compact(slices.Sorted(slices.Values(entries))) {
		if strings.ContainsAny(entry, wildcards) {
			set.patterns = append(set.patterns, entry)
		} else {
			set.plain = append(set.plain, entry)
		}
	}
	return set
}

func (s nameSet) isEmpty() bool { return len(s.plain) == 0 && len(s.patterns) == 0 }

func (s nameSet) names(name string) bool {
	_, isNamed := slices.BinarySearch(s.plain, name)
	return isNamed
}

func (s nameSet) has(name string) bool {
	return s.names(name) || slices.ContainsFunc(s.patterns, func(pattern string) bool { return matchesPattern(pattern, name) })
}

// prefixes returns the fewest texts with one of which every match of a pattern begins.
func (s nameSet) prefixes() []string {
	var all, fewest []string
	for _, pattern := range s.patterns {
		all = append(all, pattern[:strings.IndexAny(pattern, wildcards)])
	}
	slices.Sort(all)
	for _, prefix := range all {
		if len(fewest) == 0 || !strings.HasPrefix(prefix, fewest[len(fewest)-1]) {
			fewest = append(fewest, prefix)
		}
	}
	return fewest
}

func isWellFormed(pattern string) bool {
	_, err := path.Match(pattern, "")
	return err == nil && strings.Count(pattern, "[") == strings.Count(pattern, "]")
}

// matchesPattern is [path.Match], except that a slash is an ordinary character. A system
// database matches only if the pattern ends with its name, as "*/_users" does.
func matchesPattern(pattern, name string) bool {
	if isSystemDatabase(name) && path.Base(pattern) != path.Base(name) {
		return false
	}
	const slash = "\x00"
	isMatch, _ := path.Match(strings.ReplaceAll(pattern, "/", slash), strings.ReplaceAll(name, "/", slash)) // The pattern is well formed.
	return isMatch && name != ""
}

// isSystemDatabase is false for a collection, whose name has a dot.
func isSystemDatabase(name string) bool {
	base := path.Base(name)
	return strings.HasPrefix(name, "_") && !strings.Contains(name, ".") || base == "_users" || base == "_replicator"
}
