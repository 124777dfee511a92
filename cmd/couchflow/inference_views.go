package main

import (
	"cmp"
	"strings"

	"github.com/couchflow/couchflow/internal/tables/rowmap"
	"github.com/couchflow/couchflow/internal/terminal"
	"github.com/couchflow/couchflow/process/mapping"
)

// These types are how init and infer report a sample and its tables.

type sampleView struct {
	Kept      int  `json:"kept"`
	Read      int  `json:"read"`
	Total     int  `json:"total"`
	OnlyStart bool `json:"only_start"`
}

type tableView struct {
	Name    string       `json:"name"`
	Parent  string       `json:"parent,omitempty"`
	Columns []columnView `json:"columns"`
}

type columnView struct {
	Name string `json:"name"`
	Type string `json:"type"`
}

func describeSample(s mapping.Samples) *sampleView {
	return &sampleView{Kept: len(s.Docs), Read: s.Read, Total: s.Total, OnlyStart: s.OnlyStart}
}

// shownColumns is the most columns of one table that a terminal is shown.
const shownColumns = 30

func (a *app) showColumns(tables []tableView) {
	if len(tables) == 0 {
		return
	}
	list := a.stdout.Table("TABLE", "COLUMN", "TYPE")
	for _, table := range tables {
		name := table.Name
		for i, column := range table.Columns {
			if i == shownColumns && a.stdout.IsTerminal() {
				list.Row("", "and "+terminal.Count(len(table.Columns)-i)+" more", "")
				break
			}
			list.Row(name, column.Name, column.Type)
			name = ""
		}
	}
	list.Flush()
	a.stdout.Printf("\n")
}

// describeTables lists the columns as a sink will create them. A mapping leaves some columns and types implied.
func describeTables(set *mapping.Set) []tableView {
	var tables []tableView
	for _, table := range (*rowmap.Set)(set).Tables() {
		described := tableView{Name: table.Name}
		if table.ForeignKey != nil {
			described.Parent = table.ForeignKey.Parent.Name
		}
		for _, column := range table.Columns {
			kind, _, _ := strings.Cut(column.Type.String(), "(")
			described.Columns = append(described.Columns, columnView{Name: column.Name, Type: cmp.Or(kind, "text")})
		}
		tables = append(tables, described)
	}
	return tables
}
