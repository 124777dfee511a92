package couch

import (
	"regexp"
	"strings"

	"github.com/tidwall/gjson"
)

// credentialName matches the members in which CouchDB, and the login libraries that are
// built on it, keep a password, its hash, the settings of that hash, or a second factor.
var credentialName = regexp.MustCompile(`(?i)password|passwd|pbkdf2|derived_?key|^(salt|iterations|totp|oauth)$|_salt$`)

// hashSettingName matches the members at the top of an account that are settings of its hash.
var hashSettingName = regexp.MustCompile(`^(iterations|pbkdf2_prf|password_scheme)$`)

// maxCredentialDepth is how many levels of an account are searched for credentials.
const maxCredentialDepth = 16

// withoutCredentials returns an account's document without the members that match
// credentialName. It keeps booleans, such as password_change_required.
func withoutCredentials(doc string, keepsHashSettings bool) string {
	if !strings.HasPrefix(doc, "{") {
		return doc
	}
	return string(appendWithoutCredentials(nil, gjson.Parse(doc), maxCredentialDepth, keepsHashSettings))
}

func appendWithoutCredentials(out []byte, value gjson.Result, levels int, keepsHashSettings bool) []byte {
	if value.Type != gjson.JSON || levels == 0 {
		return append(out, value.Raw...)
	}
	isObject := value.IsObject()
	out = append(out, value.Raw[0])
	start := len(out)
	value.ForEach(func(name, child gjson.Result) bool {
		isKept := child.IsBool() || keepsHashSettings && hashSettingName.MatchString(name.Str)
		if isObject && !isKept && credentialName.MatchString(name.Str) {
			return true
		}
		if len(out) > start {
			out = append(out, ',')
		}
		if isObject {
			out = append(out, name.Raw...)
			out = append(out, ':')
		}
		if name.Str == "_attachments" { // Its members are named after attachments.
			out = append(out, child.Raw...)
		} else {
			out = appendWithoutCredentials(out, child, levels-1, false)
		}
		return true
	})
	if isObject {
		return append(out, '}')
	}
	return append(out, ']')
}
