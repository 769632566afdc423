package rules

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/npy"
	"github.com/lexfs/lexfs/internal/printable"
)

const (
	// soleName is the name of a rule's one array, unless it gives another.
	soleName = "data"
	maxName  = 64
)

// soleParts reads a rule without a list of parts: its prefix, if any, and then its array.
func soleParts(t *table) (parts []geometry.PartSpec) {
	t.require("global")
	if prefix := t.size("prefix"); prefix != 0 {
		parts = append(parts, geometry.PartSpec{Name: "prefix", Private: prefix})
	}
	p := storedPart(t)
	p.Name, p.Records = t.name(soleName), t.integer("records")
	if t.has("records") && p.Records < 1 {
		t.fail("records", "is %d; leave the key out for a file without record markers", p.Records)
	}
	return append(parts, p)
}

func listedParts(rule *table, spec geometry.Spec) (parts []geometry.PartSpec) {
	for _, key := range []string{"name", "global", "element", "halo", "records", "prefix"} {
		if rule.has(key) {
			rule.fail(key, "cannot be given beside part; each part has its own name, global, element and halo, and record and private do the rest")
		}
	}
	list, ok := rule.values["part"].([]any)
	if !ok {
		rule.fail("part", `must be a list of tables, such as [{name = "time", dtype = "f8"}]`)
	}
	names := map[string]bool{}
	for i := 0; i < len(list) && rule.err == nil; i++ {
		values, _ := list[i].(map[string]any)
		t := &table{values: values, source: rule.source}
		name := t.name(fmt.Sprint("part", i+1))
		if names[name] {
			t.fail("name", "another part has it too")
		}
		names[name] = true
		p := listedPart(t, rule, spec)
		if p.Name = name; t.boolean("record") {
			p.Records = 1
		}
		if parts = append(parts, p); t.err != nil {
			rule.fail(fmt.Sprintf("part %q", name), "%v", t.err)
		}
	}
	return parts
}

func listedPart(t, rule *table, spec geometry.Spec) (p geometry.PartSpec) {
	switch {
	case t.has("private"):
		t.allow("name", "record", "private", "dtype")
		t.dtype("dtype")
		if p.Private = t.size("private"); p.Private < 1 {
			t.fail("private", "is %d; give the bytes that are each rank's own", p.Private)
		}
	case t.has("value"):
		t.allow("name", "record", "value", "of", "dtype", "axes", "first")
		t.require("dtype")
		p.Value = geometry.Value(t.choice("value", t.text("value"), "local", "start", "coords", "grid", "rank", "ranks"))
		p.Of, p.Type, p.Axes, p.First = t.text("of"), t.dtype("dtype"), t.dimensions("axes"), t.integer("first")
		if !t.has("first") && (p.Value == geometry.Rank || p.Value == geometry.Coords) {
			p.First = spec.FirstRank
		}
	default:
		t.allow("name", "record", "dtype", "element", "global", "axes", "halo", "edge", "cuts", "swap", "value", "private")
		// The rule's own dtype, swap, edge and cuts serve the parts that have none.
		for _, key := range []string{"dtype", "swap"} {
			if !t.has(key) && rule.has(key) && t.values != nil {
				t.values[key] = rule.values[key]
			}
		}
		p = storedPart(t)
		if p.Axes = t.dimensions("axes"); p.Axes == nil {
			p.Axes = geometry.DefaultAxes(len(p.Global), len(spec.Grid))
		}
		if edges := rule.edges("edge", 1); len(edges) == 1 && p.Edge == nil {
			p.Edge = slices.Repeat(edges, len(p.Global))
		} else if p.Edge == nil {
			p.Edge = alongAxes(rule, "edge", edges, p.Axes, len(spec.Grid))
		}
		if p.Cuts == nil {
			p.Cuts = alongAxes(rule, "cuts", rule.cuts("cuts"), p.Axes, len(spec.Grid))
		}
	}
	return p
}

// alongAxes turns a list with an entry for each dimension of the grid into one for a part's dimensions.
func alongAxes[T any](rule *table, key string, list []T, axes []int64, dimensions int) []T {
	if list == nil {
		return nil
	}
	if len(list) != dimensions {
		rule.fail(key, "has %d entries but grid has %d dimensions", len(list), dimensions)
	}
	along := make([]T, len(axes))
	for d, axis := range axes {
		if axis >= 0 && axis < int64(len(list)) {
			along[d] = list[axis]
		}
	}
	return along
}

func storedPart(t *table) geometry.PartSpec {
	if !t.has("element") && !t.has("dtype") {
		t.fail("element", "is missing: give the bytes in one site, or their dtype")
	}
	p := geometry.PartSpec{
		Type: t.dtype("dtype"), Element: t.size("element"), Global: t.dimensions("global"),
		Cuts: t.cuts("cuts"), Halo: t.halo("halo"), Swap: t.integer("swap"),
	}
	if t.has("element") && p.Element == 0 {
		t.fail("element", "is 0; give the bytes in one site")
	}
	p.Edge = t.edges("edge", len(p.Global))
	return p
}

func (t *table) name(otherwise string) string {
	if !t.has("name") {
		return otherwise
	}
	name := t.text("name")
	if name == "" || len(name) > maxName || printable.Line(name) != name || strings.Contains(name, "{") {
		t.fail("name", "must be 1 to %d bytes of printable text, without braces", maxName)
		return otherwise
	}
	return name
}

func (t *table) dtype(key string) (dtype npy.Type) {
	if t.has(key) {
		var err error
		if dtype, err = npy.ParseType(t.text(key)); err != nil {
			t.fail(key, "%v", err)
		}
	}
	return dtype
}

// edges takes one word for all dimensions, or one for each.
func (t *table) edges(key string, dimensions int) (edges []geometry.Edge) {
	for _, edge := range t.texts(key) {
		edges = append(edges, geometry.Edge(t.choice(key, edge, string(geometry.Periodic), string(geometry.Keep))))
	}
	if len(edges) == 1 {
		return slices.Repeat(edges, dimensions)
	}
	return edges
}

// halo takes dimensions, any of which may be a pair.
func (t *table) halo(key string) []geometry.Halo {
	if !t.has(key) {
		return nil
	}
	list, ok := t.values[key].([]any)
	if !ok {
		list = []any{t.values[key]}
	}
	halos := []geometry.Halo{}
	for _, item := range list {
		numbers := t.numbers(key, item)
		if _, pair := item.([]any); !pair {
			for _, n := range numbers {
				halos = append(halos, geometry.Halo{Low: n, High: n})
			}
		} else if len(numbers) == 2 {
			halos = append(halos, geometry.Halo{Low: numbers[0], High: numbers[1]})
		} else {
			t.fail(key, "%v is not a pair [low, high]", numbers)
		}
	}
	return halos
}
