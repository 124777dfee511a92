package couchtest

import (
	"encoding/json"
	"net/http"
	"reflect"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// compileSelector knows $and, $or, and equality with or without $eq.
func compileSelector(selector gjson.Result) (matches func(doc []byte) bool, err error) {
	if !selector.IsObject() {
		return nil, badRequest("Selector must be a JSON object")
	}
	var all []func([]byte) bool
	for field, operand := range selector.Map() {
		if equals := operand.Get(`\$eq`); equals.Exists() {
			operand = equals
		}
		switch {
		case field == "$and" || field == "$or":
			var terms []func([]byte) bool
			for _, element := range operand.Array() {
				term, err := compileSelector(element)
				if err != nil {
					return nil, err
				}
				terms = append(terms, term)
			}
			decisive := field == "$or"
			all = append(all, func(doc []byte) bool { return anyIs(decisive, terms, doc) == decisive })
		case strings.HasPrefix(field, "$") || operand.IsObject():
			return nil, badRequest("couchtest has only $and, $or and $eq")
		default:
			all = append(all, func(doc []byte) bool {
				value := gjson.GetBytes(doc, field)
				return value.Exists() && reflect.DeepEqual(value.Value(), operand.Value())
			})
		}
	}
	return func(doc []byte) bool { return !anyIs(false, all, doc) }, nil
}

func anyIs(result bool, terms []func([]byte) bool, doc []byte) bool {
	return slices.ContainsFunc(terms, func(term func([]byte) bool) bool { return term(doc) == result })
}

// serveFind gives only the ids.
func serveFind(c *call) error {
	var query struct{ Selector json.RawMessage }
	if err := c.decode(&query); err != nil {
		return err
	}
	matches, err := compileSelector(gjson.ParseBytes(query.Selector))
	if err != nil {
		return err
	}
	c.db.mu.Lock()
	defer c.db.mu.Unlock()
	found := []object{}
	for id, doc := range c.db.docs {
		if winner := doc.leaves[0]; !winner.deleted && matches(winner.body) {
			found = append(found, object{"_id": id})
		}
	}
	return c.reply(http.StatusOK, object{"docs": found})
}
