package layout

import (
	"math"
	"slices"
	"testing"

	"pgregory.net/rapid"
)

// writersOfSites lists the rank that writes each site, in file order.
func writersOfSites(r *Rows) []int64 {
	ranks := []int64{0}
	for d, n := range r.Global {
		var wider []int64
		for c := range r.Grid[d] {
			_, count := Split(n, r.Grid[d], c)
			if cuts := r.cuts(d); len(cuts) > 0 {
				count = cuts[c]
			}
			for range count {
				for _, rank := range ranks {
					wider = append(wider, rank+c*r.RankStep[d])
				}
			}
		}
		ranks = wider
	}
	return ranks
}

func rankSteps(grid []int64, lastFastest bool) (steps []int64, ranks int64) {
	steps, ranks = make([]int64, len(grid)), 1
	for i := range grid {
		if lastFastest {
			i = len(grid) - 1 - i
		}
		steps[i], ranks = ranks, ranks*grid[i]
	}
	return steps, ranks
}

func TestRowsOwnerWritesToItsExtent(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		r := &Rows{Element: rapid.Int64Range(1, 5000).Draw(t, "element"), Offset: rapid.Int64Range(0, 10000).Draw(t, "offset")}
		for range rapid.IntRange(1, 4).Draw(t, "dimensions") {
			cuts, n := rapid.SliceOfN(rapid.Int64Range(1, 3), 1, 3).Draw(t, "cuts"), int64(0)
			for _, c := range cuts {
				n += c
			}
			r.Global, r.Grid = append(r.Global, n), append(r.Grid, int64(len(cuts)))
			if rapid.Bool().Draw(t, "usual split") {
				cuts = nil
			}
			r.Cuts = append(r.Cuts, cuts)
		}
		var ranks int64
		r.RankStep, ranks = rankSteps(r.Grid, rapid.Bool().Draw(t, "ranks in C order"))
		p := Placement{Extent: MinExtent * rapid.Int64Range(1, 20).Draw(t, "extent"), Nodes: rapid.IntRange(1, 9).Draw(t, "nodes"), Rows: r}
		if err := p.Check(); err != nil {
			t.Fatal(err)
		}
		var nodeOf []int
		for node := range p.Nodes {
			_, count := Split(ranks, int64(p.Nodes), int64(node))
			nodeOf = append(nodeOf, slices.Repeat([]int{node}, int(count))...)
		}
		ownerWrites := map[int64]bool{}
		for site, rank := range writersOfSites(r) {
			off := r.Offset + int64(site)*r.Element
			for e := off / p.Extent; e <= (off+r.Element-1)/p.Extent; e++ {
				ownerWrites[e] = ownerWrites[e] || p.Owner(e) == nodeOf[rank]
			}
		}
		for e, ok := range ownerWrites {
			if !ok {
				t.Fatalf("node %d owns extent %d and writes none of it", p.Owner(e), e)
			}
		}
	})
}

func TestRowsAreBalanced(t *testing.T) {
	for _, c := range []struct {
		global, grid []int64
		element      int64
		nodes        int
	}{
		{[]int64{32, 32, 256, 1024}, []int64{4, 4, 8, 8}, 576, 128},
		{[]int64{32, 32, 32, 64}, []int64{4, 2, 1, 1}, 576, 4},
		{[]int64{2048, 2048, 2048}, []int64{8, 8, 8}, 8, 16},
		{[]int64{1000, 999, 998}, []int64{3, 5, 7}, 24, 15},
		{[]int64{1 << 16, 1 << 16}, []int64{16, 16}, 8, 32},
		{[]int64{1 << 30}, []int64{64}, 8, 8},
	} {
		for _, lastFastest := range []bool{false, true} {
			steps, _ := rankSteps(c.grid, lastFastest)
			p := Placement{Extent: 4 << 20, Nodes: c.nodes, Rows: &Rows{Global: c.global, Grid: c.grid, RankStep: steps, Element: c.element}}
			sites, _ := countSites(c.global)
			owned, extents := make([]int, c.nodes), ceilDiv(sites*c.element, p.Extent)
			for e := range extents {
				owned[p.Owner(e)]++
			}
			if most, fair := slices.Max(owned), float64(extents)/float64(c.nodes); float64(most) > 1.1*fair {
				t.Errorf("%v, rank steps %v: a node owns %d extents where %.0f is fair", c, steps, most, fair)
			}
		}
	}
}

// A placement comes from a peer, so whatever passes Check must be safe to use.
func TestRowsFromAPeer(t *testing.T) {
	number := rapid.OneOf(rapid.Int64Range(1, 2), rapid.Int64Range(1, 2), rapid.Int64Range(-1, 4),
		rapid.SampledFrom([]int64{1 << 30, 1 << 61, math.MaxInt64, math.MinInt64}))
	rapid.Check(t, func(t *rapid.T) {
		for range 100 {
			list := rapid.SliceOfN(number, 0, 2)
			r := &Rows{
				Global: list.Draw(t, "global"), Grid: list.Draw(t, "grid"), RankStep: list.Draw(t, "steps"),
				Cuts: rapid.SliceOfN(list, 0, 1).Draw(t, "cuts"), Element: number.Draw(t, "element"), Offset: number.Draw(t, "offset"),
			}
			p := Placement{Extent: MinExtent, Nodes: 3, Rows: r}
			if p.Check() != nil {
				continue
			}
			for _, e := range []int64{0, 1, 1 << 40, math.MaxInt64 / MinExtent} {
				if owner := p.Owner(e); owner < 0 || owner >= p.Nodes {
					t.Fatalf("extent %d goes to node %d", e, owner)
				}
			}
		}
	})
}
