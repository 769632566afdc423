package layout

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestPlanOfTheReport(t *testing.T) {
	p, err := Pattern{[]int64{32, 32, 256, 1024}, []int64{4, 4, 8, 8}, 576, 8}.Plan(4 << 20)
	if err != nil {
		t.Fatal(err)
	}
	got := []int64{p.RunsPerRank, p.RunBytes, p.RowRanks, p.ExtentsPerRank, p.ExtentBytes, p.Nodes}
	if want := []int64{32768, 4608, 16, 8, 18874368, 128}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	// A row is two nodes, so half its bytes cross, and a few more where an extent straddles two rows.
	if share := float64(p.RowsBytes) / float64(p.FileBytes); share < 0.5 || share > 0.6 {
		t.Errorf("%.2f of the file crosses the network under rows", share)
	}
}

func TestPlanCountsTheRunsOfTheLargestBlock(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		pattern := Pattern{Element: rapid.SampledFrom([]int64{1, 576, 1 << 20}).Draw(t, "element"), RanksPerNode: 2}
		for range rapid.IntRange(1, 3).Draw(t, "dimensions") {
			n := rapid.Int64Range(1, 7).Draw(t, "sites")
			pattern.Global, pattern.Grid = append(pattern.Global, n), append(pattern.Grid, rapid.Int64Range(1, n).Draw(t, "blocks"))
		}
		plan, err := pattern.Plan(4 << 20)
		if err != nil {
			t.Fatal(err)
		}
		rows := &Rows{Global: plan.Global, Grid: plan.Grid, RankStep: slices.Repeat([]int64{1}, len(plan.Grid))}
		var runs, sites int64
		inside := false
		for _, rank := range writersOfSites(rows) {
			if rank == 0 && !inside {
				runs++
			}
			if inside = rank == 0; inside {
				sites++
			}
		}
		if plan.RunsPerRank != runs || plan.RunBytes*runs != sites*plan.Element {
			t.Fatalf("planned %d runs of %d bytes, counted %d runs and %d sites", plan.RunsPerRank, plan.RunBytes, runs, sites)
		}
	})
}

func TestBestGridExamples(t *testing.T) {
	for _, c := range []struct {
		global []int64
		ranks  int64
		want   []int64
	}{
		{[]int64{1000, 1000}, 72, []int64{9, 8}},
		{[]int64{1000, 1000}, 420, []int64{21, 20}},
		{[]int64{4096, 4096, 4096}, 1_000_000, []int64{100, 100, 100}},
		{[]int64{4, 1 << 40}, 1_000_003, []int64{1, 1_000_003}},
		{[]int64{8, 8}, 11, nil},
	} {
		if got, err := BestGrid(c.global, c.ranks); !slices.Equal(got, c.want) || (err != nil) != (c.want == nil) {
			t.Errorf("%d ranks on %v: got %v, %v; want %v", c.ranks, c.global, got, err, c.want)
		}
	}
}

func TestBestGridAgreesWithTryingEveryGrid(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		global := rapid.SliceOfN(rapid.Int64Range(1, 14), 1, 5).Draw(t, "global")
		ranks := rapid.Int64Range(1, 400).Draw(t, "ranks")
		sites, _ := countSites(global)
		var want []int64
		var least int64
		var try func(grid []int64, left, surface int64)
		try = func(grid []int64, left, surface int64) {
			if d := len(grid); d < len(global) {
				for p := global[d]; p >= 1; p-- {
					if left%p == 0 {
						try(append(grid, p), left/p, surface+(p-1)*sites/global[d])
					}
				}
			} else if left == 1 && (want == nil || surface < least) {
				want, least = slices.Clone(grid), surface
			}
		}
		try(nil, ranks, 0)
		if got, _ := BestGrid(global, ranks); !slices.Equal(got, want) {
			t.Fatalf("got %v, want %v", got, want)
		}
	})
}
