package infer

import (
	"fmt"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/layout"
)

const gfortranSubrecord = 2147483639

func listOf[T any](items []T) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = fmt.Sprint(item)
	}
	return "[" + strings.Join(texts, ", ") + "]"
}

func orderName(c bool) string {
	if c {
		return "c"
	}
	return "fortran"
}

// index turns the place of a dimension among n, the fastest first, into its place in the rule.
func index(d, n int, c bool) int {
	if c && d >= 0 {
		return n - 1 - d
	}
	return d
}

// describe puts a finding into words that stand alone.
func (f finding) describe(name string, dimensions int, c bool) string {
	var where []string
	if name != "" {
		where = append(where, name)
	}
	if f.dim >= 0 {
		where = append(where, fmt.Sprint("dimension ", index(f.dim, dimensions, c)+1))
	}
	return strings.TrimPrefix(strings.Join(where, ", ")+": "+f.text, ": ")
}

// toml writes the rule, and lists what it leaves open. It adds the name of its file to those taken.
func (a *array) toml(taken map[string]bool) (rule string, open []string) {
	var text strings.Builder
	line := func(format string, args ...any) { fmt.Fprintf(&text, format+"\n", args...) }
	main := a.parts[a.main]
	blocks, final := a.names(taken)

	line("# From %d files like %s, with %s.", len(a.blocks), blocks, a.frame)
	names := a.partNames()
	for i, p := range a.parts {
		for _, f := range p.findings {
			said := f.describe(names[i], len(p.dims), a.c)
			if f.verdict != supported {
				open, said = append(open, blocks+": "+said), "OPEN: "+said
			} else if i != a.main && f.dim >= 0 {
				continue
			}
			line("# %s", said)
		}
	}
	for _, note := range a.notes() {
		line("# Note: %s", note)
	}

	line("[[array]]\nblocks = %q\nfile = %q", blocks, final)
	var grid []int
	for _, d := range a.listed(main.dims) {
		grid = append(grid, d.count)
	}
	backwards, _ := main.rankOrder()
	line("grid = %s\norder = %q\nrank_order = %q", listOf(grid), orderName(a.c), orderName(backwards != a.c || len(main.axes()) < 2))
	if a.first == 1 {
		line("first_rank = 1")
	}
	if a.npy {
		line(`header = "npy"`)
	}
	if a.bigMarkers {
		line(`marker_order = "big"`)
	}
	if a.subrecord != 0 && a.subrecord != gfortranSubrecord {
		line("subrecord = %d", a.subrecord)
	}
	if len(a.parts) == 1 {
		line("%s", strings.Join(a.keys(main), "\n"))
		if a.records > 0 {
			line("records = %d", a.records)
		}
		return text.String(), open
	}
	line("part = [")
	for i, p := range a.parts {
		keys := append([]string{fmt.Sprintf("name = %q", names[i])}, a.keys(p)...)
		if p.value == "local" || p.value == "start" {
			keys = append(keys, fmt.Sprintf("of = %q", names[a.main]))
		}
		if p.record {
			keys = append(keys, "record = true")
		}
		line("  {%s},", strings.Join(keys, ", "))
	}
	line("]")
	return text.String(), open
}

func (f frame) String() string {
	switch {
	case f.npy:
		return "a .npy header in each"
	case f.records == 1:
		return "one Fortran record in each"
	case f.records > 1:
		return fmt.Sprint(f.records, " Fortran records in each")
	}
	return "no record markers"
}

// listed puts dimensions in the rule's order.
func (a *array) listed(dims []dim) []dim {
	if a.c {
		return reversed(dims)
	}
	return dims
}

func (a *array) names(taken map[string]bool) (blocks, final string) {
	dims := a.listed(a.parts[a.main].dims)
	place := func(column int) int {
		return slices.IndexFunc(dims, func(d dim) bool { return d.axis == a.axes[slices.Index(a.columns, column)] })
	}
	coordinate := func(column int) string {
		d := -1
		switch first, last := a.columns[0], a.columns[len(a.columns)-1]; {
		case a.axes == nil && column == first:
			return "rank"
		case a.axes == nil:
		case slices.Contains(a.columns, column):
			d = place(column)
		case slices.Contains(a.siblings(), column):
			if d = place(last) + 1; column < first {
				d = place(first) - 1
			}
			if d < 0 || d >= len(dims) || dims[d].count > 1 {
				d = -1
			}
		}
		if d < 0 || d >= len(letters) {
			return ""
		}
		return letters[d : d+1]
	}
	for n := 1; final == "" || taken[final]; n++ {
		ending := ".all"
		if n > 1 {
			ending += fmt.Sprint(n)
		}
		if a.npy {
			ending += ".npy"
		}
		blocks, final = a.patterns(coordinate, ending)
	}
	taken[final] = true
	return blocks, final
}

func (a *array) partNames() (names []string) {
	if len(a.parts) == 1 {
		return []string{""}
	}
	counts := map[string]int{}
	for _, p := range a.parts {
		kind := "field"
		switch {
		case p.value != "":
			kind = p.value
		case p.private:
			kind = "private"
		case len(p.axes()) == 0 && (len(p.dims) == 0 || p.dims[0].grid < 0):
			kind = "shared"
		}
		counts[kind]++
		names = append(names, fmt.Sprint(kind, counts[kind]))
	}
	return names
}

// notes are the choices that make no difference to these files, and would on another grid.
func (a *array) notes() (notes []string) {
	main := a.parts[a.main]
	if !main.certain() {
		return nil
	}
	if len(main.axes()) == 1 && len(main.dims) > 1 && a.axes == nil {
		notes = append(notes, "only one dimension is split, so rank_order is a guess: MPI_Cart_create's. Check it before you split two")
	}
	if len(a.axes) > 0 {
		notes = append(notes, "the names give coordinates, so rank_order is a guess. It does not affect where bytes go")
	}
	if !a.npy && !a.hinted {
		notes = append(notes, "other lengths can give the same file, since the bytes may not show where a site or a dimension that is not split ends. --global settles them")
	}
	if slices.ContainsFunc(a.parts, func(p part) bool { return p.dtype != "" && !p.given }) {
		notes = append(notes, "dtype is judged from the values. It does not affect where bytes go")
	}
	if slices.ContainsFunc(main.dims, func(d dim) bool { return !d.even() }) {
		notes = append(notes, "the blocks are not cut in the usual way, so cuts must change with the grid")
	}
	return notes
}

func (d dim) even() bool {
	total := sum(d.cuts)
	for c, sites := range d.cuts {
		if _, usual := layout.Split(total, int64(d.count), int64(c)); sites != usual {
			return false
		}
	}
	return true
}

// keys are those that a part and a plain array have in common.
func (a *array) keys(p part) (keys []string) {
	add := func(format string, args ...any) { keys = append(keys, fmt.Sprintf(format, args...)) }
	if p.private {
		return []string{fmt.Sprint("private = ", p.element)}
	}
	var global []int64
	var axes, usual []int
	var halos, edges, cuts []string
	n := len(a.parts[a.main].dims)
	for i, d := range a.listed(p.dims) {
		global, axes, usual = append(global, sum(d.cuts)), append(axes, index(d.grid, n, a.c)), append(usual, i)
		halo, edge, cut := fmt.Sprint(d.low), `"keep"`, "[]"
		if d.low != d.high {
			halo = listOf([]int64{d.low, d.high})
		}
		if d.periodic {
			edge = `"periodic"`
		}
		if !d.even() {
			cut = listOf(d.cuts)
		}
		halos, edges, cuts = append(halos, halo), append(edges, edge), append(cuts, cut)
	}
	if len(global) > 0 {
		add("global = %s", listOf(global))
	}
	if len(global) > 0 && (len(axes) != n || !slices.Equal(axes, usual)) {
		add("axes = %s", listOf(axes))
	}
	if p.dtype != "" {
		add("dtype = %q", p.dtype)
	}
	if p.value != "" {
		add("value = %q", p.value)
		if p.first == 1 || a.first == 1 {
			add("first = %d", p.first)
		}
		if p.value != "rank" && len(p.chosen) < n {
			for _, d := range p.chosen {
				axes = append(axes, index(d, n, a.c))
			}
			add("axes = %s", listOf(axes))
		}
	} else if p.dtype == "" || p.element != p.unit {
		add("element = %d", p.element)
	}
	if p.hasHalo() {
		add("halo = %s", listOf(halos))
		if periodic := func(d dim) bool { return d.periodic }; !slices.ContainsFunc(p.dims, periodic) {
			add(`edge = "keep"`)
		} else if !slices.ContainsFunc(p.dims, func(d dim) bool { return d.halo() > 0 && !d.periodic }) {
			add(`edge = "periodic"`)
		} else {
			add("edge = %s", listOf(edges))
		}
	}
	if slices.ContainsFunc(cuts, func(cut string) bool { return cut != "[]" }) {
		add("cuts = %s", listOf(cuts))
	}
	return keys
}
