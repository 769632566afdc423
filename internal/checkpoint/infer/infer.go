// Package infer writes a rule for existing per-rank files, and tests a rule against them.
//
// It works from the outside in:
//
//	names       give the pattern, and the ranks or their coordinates (names.go)
//	structure   Fortran record markers or a .npy header cut each file into fields (frame.go)
//	joints      ghost sites that equal a neighbour's sites, or else values that run on smoothly, show
//	            how the blocks of the largest field meet along each axis of the grid (search.go)
//	shape       the joints nest into dimensions (assemble.go), which the user's hints may name (hints.go)
//	parts       the other fields are tried as slices of that shape (parts.go)
//
// The search only proposes. A rule counts as certain when judge, which samples faces all over the grid,
// finds evidence for each of its dimensions, and no rival came close.
package infer

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/printable"
)

// Report is what to print, and what the files leave open or contradict.
type Report struct {
	Text     string
	Problems []string
	read     int64 // bytes
}

func (r *Report) open(problem string) {
	problem = printable.Line(problem)
	r.Text, r.Problems = r.Text+"\n# OPEN: "+problem+"\n", append(r.Problems, problem)
}

// Infer writes a rules file for the per-rank files under dir, with the evidence as comments.
func Infer(dir string, hints Hints) (Report, error) {
	if err := hints.check(); err != nil {
		return Report{}, exit.Errorf(exit.Usage, "%w", err)
	}
	r := &reader{}
	defer r.close()
	files, err := list(r, dir)
	if err != nil {
		return Report{}, exit.Errorf(exit.Usage, "%w", err)
	}
	var report Report
	var texts, skipped []string
	taken := map[string]bool{}
	for _, f := range families(files) {
		a, err := inferFamily(f, hints)
		if err != nil {
			skipped = append(skipped, printable.Line(fmt.Sprintf("%s: %v", f, err)))
			if _, plain := err.(notBlocks); !plain { //nolint:errorlint // it is never wrapped
				report.Problems = append(report.Problems, skipped[len(skipped)-1])
			}
			continue
		}
		text, open := a.toml(taken)
		texts, report.Problems = append(texts, text), append(report.Problems, open...)
	}
	switch {
	case r.err != nil:
		return Report{}, exit.Errorf(exit.Unable, "%w", r.err)
	case len(texts) == 0:
		cause := "their names must differ in a number that runs from 0 or 1 without a gap"
		if len(skipped) > 0 {
			cause = strings.Join(skipped[:min(len(skipped), 5)], "; ")
		}
		return Report{}, exit.Errorf(exit.Data, "found no array with a file for each rank under %s: %s", dir, cause)
	}
	for _, line := range skipped {
		texts = append(texts, "# No rule for "+line+"\n")
	}
	report.Text, report.read = strings.Join(texts, "\n"), r.total
	// The search only samples, and knows nothing of a rule's limits.
	written, err := rules.Parse([]byte(report.Text), func(string) (string, bool) { return "", false })
	if err != nil {
		report.open("these rules need editing before lexfs takes them: " + err.Error())
		return report, nil
	}
	for _, a := range written.Arrays {
		if _, found := gather(written, a, files); found.verdict() == contradicted {
			report.open(found[0].text)
		}
	}
	return report, nil
}

func (h Hints) check() error {
	if h.Global != nil && h.Grid != nil && len(h.Global) != len(h.Grid) {
		return fmt.Errorf("--global has %d dimensions and --grid has %d", len(h.Global), len(h.Grid))
	}
	if h.dimensions() > maxDimensions || slices.ContainsFunc(h.Global, func(n int64) bool { return n > 1<<48 }) {
		return fmt.Errorf("an array has at most %d dimensions, of at most 2^48 sites", maxDimensions)
	}
	if _, err := parseNumber(cmp.Or(h.Dtype, "f8")); err != nil {
		return fmt.Errorf("--dtype: %w", err)
	}
	return nil
}

const maxDimensions = 12

// notBlocks says why a family is plainly something else, such as logs.
type notBlocks string

func (n notBlocks) Error() string { return string(n) }

// An array is all that is known of one family's rule.
type array struct {
	naming
	frame
	parts  []part
	main   int  // the part whose dimensions are the grid's
	hinted bool // the user gave its lengths
}

func inferFamily(f *family, hints Hints) (best *array, err error) {
	if kind := foreign(slices.MaxFunc(f.files, func(a, b *file) int { return cmp.Compare(a.size, b.size) })); kind != "" {
		return nil, notBlocks("they are " + kind + " files")
	}
	if name := f.String(); strings.ContainsAny(name, "{}") || printable.Line(name) != name || strings.TrimSpace(name) != name {
		return nil, errors.New("a pattern cannot hold such a name")
	}
	err = notBlocks("no number in their names runs from 0 or 1 without a gap")
	namings := f.namings()
	if fitting := slices.DeleteFunc(slices.Clone(namings), func(n naming) bool { return !hints.allow(len(n.blocks)) }); len(fitting) > 0 {
		namings = fitting
	}
	for _, n := range namings {
		a, failed := inferArray(n, hints)
		switch {
		case failed != nil:
			err = failed
		case a.parts[a.main].certain():
			// One coordinate of two would also give a rule, for a single row of the grid.
			if main := &a.parts[a.main]; n.ignored && hints.dimensions() == 0 && len(main.axes()) == len(n.columns) {
				main.doubt(-1, "another number in the names is taken for a step, but could be a coordinate: give --grid")
			}
			return a, nil
		case best == nil:
			best = a
		}
	}
	if best == nil {
		return nil, err
	}
	return best, nil
}

func (h Hints) allow(ranks int) bool {
	for _, count := range h.Grid {
		if int64(ranks)%count != 0 {
			return false
		}
		ranks /= int(count)
	}
	return h.Grid == nil || ranks == 1
}

func inferArray(n naming, hints Hints) (a *array, err error) {
	if rank := slices.IndexFunc(n.blocks, func(f *file) bool { return f.size == 0 }); rank >= 0 {
		return nil, fmt.Errorf("the file of rank %d is empty", rank)
	}
	a = &array{naming: n, hinted: hints.Global != nil}
	if a.frame, err = readFrame(n.blocks); err != nil {
		return nil, err
	}
	for _, f := range a.fields {
		f.setNumber("")
	}
	chosen, main, margin := a.findMain(hints)
	f := a.fields[chosen]
	main.guess = a.present(main.field, main.guess, hints)

	sp := splitter{main: part{guess: main.guess, number: main.number}, c: a.c, numbered: n.axes == nil}
	for i, other := range a.fields {
		first := len(a.parts)
		if i != chosen {
			a.parts = append(a.parts, sp.parts(other)...)
		} else {
			a.parts = append(a.parts, sp.sequence(f.slice(func(int) (int64, int64) { return 0, margin[0] }))...)
			a.main, a.parts = len(a.parts), append(a.parts, sp.main)
			a.parts = append(a.parts, sp.sequence(f.after(func(rank int) int64 { return f.blocks[rank].size - margin[1] }))...)
		}
		a.parts[first].record = a.records > 0
	}
	return a, nil
}

// setNumber takes the type from a header, from the user or from the values, in that order.
func (f *field) setNumber(dtype string) {
	if f.locals != nil {
		return
	}
	n, err := parseNumber(dtype)
	if err != nil || slices.ContainsFunc(f.blocks, func(b span) bool { return b.size%n.unit != 0 }) {
		var seen int
		if n, seen = guessNumber(f.blocks); seen < 16 {
			n.dtype = ""
		}
	}
	f.number, f.overlaps, f.roughs = n, nil, nil
}

// A found field has been searched.
type found struct {
	*field
	guess
}

// findMain searches the largest fields until one shows the whole grid, if need be without a header and
// a trailer. It returns that field's index, what is left of it, and the lengths of those two.
func (a *array) findMain(hints Hints) (index int, main found, margin [2]int64) {
	order := make([]int, len(a.fields))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(i, j int) int { return cmp.Compare(a.fields[j].blocks[0].size, a.fields[i].blocks[0].size) })
	try := func(f *field) found {
		f.setNumber(hints.Dtype)
		g := search(f, a.axes)
		if a.axes != nil && len(g.axes()) < len(a.axes) {
			g = guess{}
		}
		return found{f, g}
	}
	for n, i := range order[:min(len(order), 8)] {
		if next := try(a.fields[i]); next.certain() {
			return i, next, margin
		} else if n == 0 {
			main = next
		}
	}
	if f := main.field; !a.npy && a.records <= maxParts {
		for _, m := range margins(f) {
			if next := try(f.slice(func(rank int) (int64, int64) { return m[0], f.blocks[rank].size - m[0] - m[1] })); next.certain() {
				return order[0], next, m
			}
		}
	}
	return order[0], main, margin
}

// present chooses the order in which the rule lists its dimensions, and gives them the user's lengths.
func (a *array) present(f *field, g guess, hints Hints) guess {
	orders := []bool{a.c}
	if !a.npy {
		// The first coordinate in a name is the first dimension.
		a.c = a.records == 0 && len(a.axes) > 1 && g.dims != nil && slices.Equal(g.axes(), reversed(a.axes))
		orders = []bool{a.c, !a.c}
	}
	switch {
	case g.dims == nil || g.verdict() == contradicted && hints.Global != nil:
		g, a.c = hints.fallback(f, a.axes, orders)
		a.c = a.c || a.npy && orders[0]
	case hints.dimensions() > 0:
		named, best := shape{}, -1
		for _, c := range orders {
			if s, score := hints.in(c).reshape(f, g.shape); score > best {
				named, best, a.c = s, score, c
			}
		}
		if best < 0 {
			g.doubt(-1, "no order of --global and --grid fits what the files show, which is this")
			break
		}
		doubts := slices.DeleteFunc(g.findings, func(f finding) bool { return f.dim >= 0 && f.verdict != unknown })
		named = withEdges(f, named)
		g = guess{named, judge(f, named, nil)}
		for _, d := range doubts {
			g.doubt(-1, "%s", d.text)
		}
	}
	if !hints.allow(len(f.blocks)) {
		g.doubt(-1, "--grid does not have %d ranks", len(f.blocks))
	}
	if _, ok := g.rankOrder(); !ok && a.axes == nil {
		g.doubt(-1, "the ranks run through the grid in neither order")
	}
	return g
}

// rankOrder reports whether the ranks run through the slowest dimension first, and whether they keep to an order.
func (s shape) rankOrder() (backwards, ok bool) {
	byStep := func(x, y axis) int { return x.step - y.step }
	forwards := slices.IsSortedFunc(s.axes(), byStep)
	return !forwards, forwards || slices.IsSortedFunc(reversed(s.axes()), byStep)
}
