// Package page shows a benchmark's results: as text for a terminal, or as one HTML file with plots
// that needs nothing else to be read.
package page

import (
	_ "embed"
	"fmt"
	"html/template"
	"io"
	"strings"
	"text/tabwriter"
)

// Page is a result. All its strings are plain text.
type Page struct {
	Title    string
	Verdict  string // the answer, in a sentence or two
	Failed   bool   // the answer is that something is wrong
	Facts    []Fact
	Sections []Section
	Notes    []string // what qualifies this result
	Terms    []Fact   // what the entries' names mean; in HTML only
	Method   []string // how any result is obtained; in HTML only
}

// Fact is one line about what was run.
type Fact struct{ Name, Value string }

// Section is a table whose first row names its columns, and the plots of it.
type Section struct {
	Title  string
	Table  [][]string
	Prose  bool // the table holds words, not figures
	Charts []Chart
}

// WriteText prints the page without its plots, with the verdict last, where a terminal leaves it in sight.
func (p Page) WriteText(w io.Writer) error {
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, fact := range p.Facts {
		fmt.Fprintf(columns, "%s:\t%s\n", fact.Name, fact.Value)
	}
	for _, section := range p.Sections {
		if len(section.Table) > 0 {
			fmt.Fprintf(columns, "\n%s\n", section.Title)
		}
		for _, row := range section.Table {
			fmt.Fprintf(columns, "  %s\n", strings.Join(row, "\t"))
		}
	}
	if err := columns.Flush(); err != nil {
		return err
	}
	text.WriteString("\n")
	for _, note := range p.Notes {
		fmt.Fprintf(&text, "Note: %s\n", note)
	}
	_, err := fmt.Fprintf(w, "%s%s\n", &text, p.Verdict)
	return err
}

// Count writes "1 node" or "4 nodes".
func Count(n int, thing string) string {
	if n != 1 {
		thing += "s"
	}
	return fmt.Sprint(n, " ", thing)
}

//go:embed page.html
var layout string

// WriteHTML writes the whole page.
func (p Page) WriteHTML(w io.Writer) error {
	t, err := template.New("page").Funcs(template.FuncMap{"svg": svg}).Parse(layout)
	if err != nil {
		return err
	}
	return t.Execute(w, p)
}
