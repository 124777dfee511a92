package rawjson

import (
	"slices"

	"github.com/tidwall/gjson"
)

// Match reports whether two JSON texts have the same value. In want, a string that equals wildcard
// matches any value, and as a member it also matches no member. Of two members with one name,
// the last counts.
func Match(want, got, wildcard string) bool {
	return want == got || gjson.Valid(want) && gjson.Valid(got) && matchValue(gjson.Parse(want), gjson.Parse(got), wildcard)
}

func matchValue(want, got gjson.Result, wildcard string) bool {
	switch {
	case want.Type == gjson.String && want.Str == wildcard, want.Raw == got.Raw:
		return true
	case want.IsArray() && got.IsArray():
		return slices.EqualFunc(want.Array(), got.Array(), func(w, g gjson.Result) bool { return matchValue(w, g, wildcard) })
	case want.IsObject() && got.IsObject():
		return matchMembers(membersOf(want), membersOf(got), wildcard)
	case want.Type == gjson.JSON || want.Type != got.Type || !got.Exists():
		return false
	}
	return Equal(want.Raw, got.Raw)
}

func matchMembers(want, got map[string]gjson.Result, wildcard string) bool {
	for name, value := range want {
		if !matchValue(value, got[name], wildcard) {
			return false
		}
		delete(got, name)
	}
	return len(got) == 0
}

func membersOf(object gjson.Result) map[string]gjson.Result {
	members := map[string]gjson.Result{}
	for name, value := range object.ForEach {
		members[name.Str] = value
	}
	return members
}
