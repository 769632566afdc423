package infer

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/lexfs/lexfs/internal/checkpoint/geometry"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/printable"
	"github.com/lexfs/lexfs/layout"
)

// Verify tests rules against the per-rank files under dir. The report's problems are contradictions:
// what the files can neither confirm nor refute is only in its text.
func Verify(dir string, r *rules.Rules) (Report, error) {
	if len(r.Arrays) == 0 {
		return Report{}, exit.Errorf(exit.Usage, "the rules have no [[array]], so there is nothing to test")
	}
	in := &reader{}
	defer in.close()
	files, err := list(in, dir)
	if err != nil {
		return Report{}, exit.Errorf(exit.Usage, "%w", err)
	}
	var report Report
	var text strings.Builder
	matched := false
	for _, a := range r.Arrays {
		fmt.Fprintln(&text, printable.Line(a.String()))
		blocks, all := gather(r, a, files)
		if matched = matched || all != nil; all == nil {
			all = findings{{unknown, -1, "no file has such a name"}}
		}
		for _, p := range a.Stored {
			if blocks != nil && all.verdict() > contradicted {
				all = append(all, verifyPart(a, p, blocks)...)
			}
		}
		for _, f := range all {
			label := map[verdict]string{contradicted: "WRONG", unknown: "not confirmed", stale: "fits", supported: "fits"}[f.verdict]
			fmt.Fprintf(&text, "  %s: %s\n", label, printable.Line(f.text))
			if f.verdict == contradicted {
				report.Problems = append(report.Problems, printable.Line(a.Blocks.String()+": "+f.text))
			}
		}
	}
	if !matched {
		report.Problems = []string{"no file matches blocks, which is relative to " + printable.Name(dir)}
	}
	if in.err != nil {
		return Report{}, exit.Errorf(exit.Unable, "%w", in.err)
	}
	report.Text = text.String()
	return report, nil
}

// gather finds the blocks of a rule's last checkpoint that has them all, and checks their names, sizes
// and fixed bytes. It has no findings if no name matches, and no blocks if it has a contradiction.
func gather(r *rules.Rules, a *rules.Array, files map[string]*file) ([]span, findings) {
	wrong := func(format string, args ...any) ([]span, findings) {
		return nil, findings{{contradicted, -1, fmt.Sprintf(format, args...)}}
	}
	checkpoints, want := map[string]map[int64]*file{}, a.Ranks()
	for _, name := range slices.Sorted(maps.Keys(files)) {
		block, ok := r.Match(name)
		if !ok || block.Array != a {
			continue
		} else if block.Err != nil {
			return wrong("%s: %v", name, block.Err)
		}
		key := digits.ReplaceAllStringFunc(block.File, func(n string) string { return fmt.Sprintf("%30s", n) })
		if checkpoints[key] == nil {
			checkpoints[key] = map[int64]*file{}
		}
		checkpoints[key][block.Rank] = files[name]
	}
	if a.Shared() {
		want = 1
	}
	most := 0
	for _, key := range slices.Backward(slices.Sorted(maps.Keys(checkpoints))) {
		found := checkpoints[key]
		if most = max(most, len(found)); int64(len(found)) < want {
			continue
		}
		if a.Shared() && found[0].size != a.Start(a.Ranks()) {
			return wrong("%s has %d bytes, and the rule gives %d", found[0].path, found[0].size, a.Start(a.Ranks()))
		}
		blocks := make([]span, a.Ranks())
		for rank := range a.Ranks() {
			if a.Shared() {
				blocks[rank] = found[0].whole().slice(a.Start(rank), a.BlockSize(rank))
			} else if blocks[rank] = found[rank].whole(); blocks[rank].size != a.BlockSize(rank) {
				return wrong("%s has %d bytes, and the rule gives %d", found[rank].path, blocks[rank].size, a.BlockSize(rank))
			}
		}
		for rank := range sample(a.Ranks(), thorough) {
			if err := checkFixed(a, rank, &blocks[rank]); err != nil {
				return wrong("%s: %v", blocks[rank].file.path, err)
			}
		}
		return blocks, findings{{supported, -1, fmt.Sprintf("the names and sizes of %d blocks, and any markers and values in them", len(blocks))}}
	}
	if most > 0 {
		return wrong("the grid has %d ranks, and no checkpoint has more than %d files", want, most)
	}
	return nil, nil
}

// checkFixed checks the record markers, values and headers, which lie at the ends of the stored parts.
func checkFixed(a *rules.Array, rank int64, file *span) error {
	b, err := a.Block(rank)
	if err != nil {
		return err
	}
	const reach = 512
	ends := []int64{0, file.size}
	for _, p := range a.Stored {
		ends = append(ends, b.Locate(p, 0))
	}
	for _, end := range ends {
		from := max(end-reach, 0)
		window := make([]byte, min(end+reach, file.size)-from)
		for i := range window {
			window[i] = byte(file.word(from+int64(i), 1))
		}
		bad := int64(-1)
		err := b.Write(from, window, geometry.Sink{
			Sites:  func(*layout.View, int64, []byte) error { return nil },
			Prefix: func(int64, []byte) {},
			Marker: func(off int64, right bool) {
				if !right && bad < 0 {
					bad = off
				}
			},
		})
		if err != nil {
			return err
		} else if bad >= 0 {
			return b.BadMarker(bad)
		}
	}
	return nil
}

func verifyPart(a *rules.Array, p *geometry.Part, blocks []span) (all findings) {
	s, grid := shapeOf(a, p)
	f := &field{}
	for rank, whole := range blocks {
		b, err := a.Block(int64(rank))
		if err != nil {
			return findings{{contradicted, -1, err.Error()}}
		}
		start, size := b.Locate(p, 0), s.bytes(rank)
		part := whole.slice(start, size)
		if b.Locate(p, size-1) != start+size-1 { // there are markers within it
			part = span{file: whole.file, size: size, locate: func(off int64) int64 { return whole.skip + b.Locate(p, off) }}
		}
		f.blocks = append(f.blocks, part)
	}
	if f.number = numberOf(p.Type); p.Type.Size == 0 {
		if f.number, _ = guessNumber(f.blocks); s.element%f.size != 0 {
			f.number = opaque
		}
	}

	all = judge(f, s, grid)
	if len(s.axes()) < len(grid) && all.verdict() > contradicted {
		all = append(all, finding{supported, -1, "the ranks that share it hold equal copies"})
	}
	// Under wrong strides smooth values look rough, which is no contradiction until better strides are found.
	if all.verdict() == unknown && len(s.axes()) == len(grid) {
		if g := search(f, nil); g.certain() && !g.agrees(s, len(blocks)) {
			all = append(all, finding{contradicted, -1, "the values fit together in another way, which lexfs infer prints without --rules"})
		}
	}
	name := ""
	if a.Listed {
		name = p.Name
	}
	for i, found := range all {
		all[i].text = found.describe(name, len(s.dims), a.Order == geometry.C)
	}
	return all
}

// shapeOf returns a stored part's shape, and the axes of the rule's grid.
func shapeOf(a *rules.Array, p *geometry.Part) (s shape, grid []axis) {
	axes := slices.Repeat([]axis{unsplit}, len(a.Grid))
	for d, count := range a.Grid {
		if count > 1 {
			next := make([]int64, len(a.Grid))
			next[d] = 1
			axes[d] = axis{int(a.Rank(next)), int(count)}
			grid = append(grid, axes[d])
		}
	}
	s.element = p.Element
	for d := range p.Global {
		next := dim{axis: unsplit, cuts: p.Lengths(p.Cuts, d), low: p.Halo[d].Low, high: p.Halo[d].High, periodic: p.Edge[d] == geometry.Periodic}
		if p.Axes[d] != geometry.NoAxis {
			next.axis = axes[p.Axes[d]]
		}
		s.dims = append(s.dims, next)
	}
	if a.Order == geometry.C {
		slices.Reverse(s.dims)
	}
	return s, grid
}

// agrees reports whether two shapes put a sample of the blocks' bytes in the same places.
func (s shape) agrees(other shape, ranks int) bool {
	for rank := range sample(int64(ranks), quick) {
		for off := range sample(s.bytes(int(rank)), thorough) {
			if here, there := s.place(int(rank), off), other.place(int(rank), off); here >= 0 && there >= 0 && here != there {
				return false
			}
		}
	}
	return true
}

// place is where a byte of a block lies in the global file, or -1 in a halo.
func (s shape) place(rank int, off int64) int64 {
	place, stride := off%s.element, s.element
	off /= s.element
	for _, d := range s.dims {
		at, sites := off%d.local(rank)-d.low, sum(d.cuts)
		if at < 0 || at >= d.owned(rank) {
			return -1
		}
		if !d.periodic {
			at, sites = at+d.low, sites+d.halo()
		}
		place, stride, off = place+(d.start(rank)+at)*stride, stride*sites, off/d.local(rank)
	}
	return place
}
