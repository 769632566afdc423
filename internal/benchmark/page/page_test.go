package page

import (
	"strings"
	"testing"

	"github.com/lexfs/lexfs/internal/benchmark/stats"
)

func TestHTMLIsSelfContainedAndKeepsTextAsText(t *testing.T) {
	const text = `</title></text><script>alert("&")</script>`
	var some, zero stats.Series
	some.Add(3)
	some.Add(5)
	zero.Add(0)
	p := Page{Title: text, Verdict: text, Facts: []Fact{{text, text}}, Notes: []string{text}, Method: []string{text},
		Sections: []Section{{Title: text, Table: [][]string{{text}, {text}}, Charts: []Chart{
			{Title: text, Unit: text, Better: text, Entries: []Entry{{text, Lexfs, []stats.Series{some}}}},
			{Entries: []Entry{{"nothing but zero", Direct, []stats.Series{zero}}}},
			{Nodes: []int{1, 2, 4}, Entries: []Entry{{text, Control, []stats.Series{some, {}, zero}}}},
		}}}}
	var out strings.Builder
	if err := p.WriteHTML(&out); err != nil {
		t.Fatal(err)
	}
	html := out.String()
	for _, banned := range []string{"<script", "http:", "https:", "src=", "href=", "NaN"} {
		if strings.Contains(html, banned) {
			t.Errorf("the page contains %q", banned)
		}
	}
	if opened, closed := strings.Count(html, "<svg"), strings.Count(html, "</svg>"); opened != 3 || closed != 3 {
		t.Errorf("%d plots begin and %d end, want 3", opened, closed)
	}
	if !strings.Contains(html, "&lt;script&gt;") {
		t.Error("the text was dropped, not escaped")
	}
}
