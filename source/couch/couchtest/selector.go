package couchtest

import (
	"reflect"
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// compileSelector returns the test for a selector. It supports $and, $or, $ne, and equality with or without $eq.
func compileSelector(selector gjson.Result) (matches func(doc []byte) bool, err error) {
	if !selector.IsObject() {
		return nil, badRequest("Selector must be a JSON object")
	}
	var all []func([]byte) bool
	for field, operand := range selector.Map() {
		if equals := operand.Get(`\$eq`); equals.Exists() {
			operand = equals
		}
		wantEqual := true
		if differs := operand.Get(`\$ne`); differs.Exists() {
			operand = differs
			wantEqual = false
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
			if field == "$and" {
				all = append(all, terms...)
			} else {
				all = append(all, func(doc []byte) bool { return anyReturns(true, terms, doc) })
			}
		case strings.HasPrefix(field, "$") || operand.IsObject():
			return nil, badRequest("couchtest has only $and, $or, $eq and $ne")
		default:
			all = append(all, func(doc []byte) bool {
				value := gjson.GetBytes(doc, field)
				return value.Exists() && reflect.DeepEqual(value.Value(), operand.Value()) == wantEqual
			})
		}
	}
	return func(doc []byte) bool { return !anyReturns(false, all, doc) }, nil
}

func anyReturns(result bool, terms []func([]byte) bool, doc []byte) bool {
	return slices.ContainsFunc(terms, func(term func([]byte) bool) bool { return term(doc) == result })
}

// SetFilter adds a filter function to CouchDB, under a name such as "app/orders". A feed
// can also ask for it as a view. It writes no design document, so a source does not see it as an edit.
func (db *DB) SetFilter(name string, passes func(doc []byte) bool) {
	db.mu.Lock()
	defer db.mu.Unlock()
	db.filters[name] = passes
}

func (c *call) filterFunction(name string) (func(doc []byte) bool, error) {
	db := c.database.keyspace("", false)
	db.mu.Lock()
	defer db.mu.Unlock()
	if db.filters[name] == nil {
		return nil, notFound("missing")
	}
	return db.filters[name], nil
}
