package layout

import (
	"errors"
	"fmt"
)

const (
	// twoPhasePiece is the size of write at which the two-phase scheme stops widening its rows.
	twoPhasePiece = 4 << 20
	// trafficSamples puts the estimate of traffic within about half a percent of the array.
	trafficSamples = 1 << 15
)

// Pattern is an array, first dimension fastest, and the ranks that write it, which run through the grid
// in the same order.
type Pattern struct {
	Global       []int64 `json:"global"`
	Grid         []int64 `json:"grid"`
	Element      int64   `json:"element"`
	RanksPerNode int64   `json:"ranks_per_node"`
}

// Plan is what a pattern costs. Figures for one rank are those of the largest block.
type Plan struct {
	Pattern
	Ranks      int64   `json:"ranks"`
	Nodes      int64   `json:"nodes"`
	FileBytes  int64   `json:"file_bytes"`
	Block      []int64 `json:"block"`
	BlockBytes int64   `json:"block_bytes"`

	// Written directly.
	RunsPerRank int64 `json:"runs_per_rank"`
	RunBytes    int64 `json:"run_bytes"`

	// Written in two phases: the ranks of a row exchange their blocks, then each writes large extents.
	RowDimensions  int   `json:"row_dimensions"`
	RowRanks       int64 `json:"row_ranks"`
	ExtentsPerRank int64 `json:"extents_per_rank"`
	ExtentBytes    int64 `json:"extent_bytes"`

	// Written through lexfs.
	Flushes      int64 `json:"flushes"`
	FlushBytes   int64 `json:"flush_bytes"`
	OverlapBytes int64 `json:"overlap_bytes_per_node"` // buffers that hold a node's whole share of the file
	StripedBytes int64 `json:"network_bytes_striped"`  // an expectation
	RowsBytes    int64 `json:"network_bytes_rows"`     // an estimate, by sampling the placement
	StripeCount  int64 `json:"stripe_count"`
	StripeBytes  int64 `json:"stripe_bytes"`
}

// Plan works out the costs for daemons with the given size of extent.
func (p Pattern) Plan(extent int64) (Plan, error) {
	plan := Plan{Pattern: p, BlockBytes: p.Element, StripeBytes: extent}
	var err error
	if plan.Ranks, plan.FileBytes, err = p.measure(); err != nil {
		return Plan{}, err
	}
	if extent < MinExtent || extent > MaxExtent {
		return Plan{}, fmt.Errorf("extent is %d; it must be from %d to %d bytes", extent, MinExtent, MaxExtent)
	}
	for d, n := range p.Global {
		plan.Block = append(plan.Block, ceilDiv(n, p.Grid[d]))
		plan.BlockBytes *= plan.Block[d]
	}
	plan.RunBytes = p.rowRun(0)
	plan.RunsPerRank = plan.BlockBytes / plan.RunBytes

	// A block smaller than the target can do no better than to become one piece.
	for plan.RowRanks = 1; p.rowRun(plan.RowDimensions) < min(twoPhasePiece, plan.BlockBytes); plan.RowDimensions++ {
		plan.RowRanks *= p.Grid[plan.RowDimensions]
	}
	plan.ExtentBytes = min(p.rowRun(plan.RowDimensions), plan.BlockBytes)
	plan.ExtentsPerRank = ceilDiv(plan.BlockBytes, plan.ExtentBytes)

	plan.Nodes = ceilDiv(plan.Ranks, p.RanksPerNode)
	plan.Flushes, plan.FlushBytes = ceilDiv(plan.FileBytes, extent), min(extent, plan.FileBytes)
	plan.OverlapBytes = ceilDiv(plan.Flushes, plan.Nodes) * plan.FlushBytes
	plan.StripedBytes = plan.FileBytes - plan.FileBytes/plan.Nodes
	plan.RowsBytes = plan.rowsTraffic(extent)
	plan.StripeCount = min(plan.Nodes, plan.Flushes, MaxStripes)
	return plan, nil
}

func (p Pattern) measure() (ranks, bytes int64, err error) {
	sites, err := countSites(p.Global)
	if err != nil {
		return 0, 0, err
	}
	if len(p.Grid) != len(p.Global) {
		return 0, 0, fmt.Errorf("grid has %d dimensions but global has %d; give 1 for a dimension that is not split", len(p.Grid), len(p.Global))
	}
	ranks = 1
	for d, blocks := range p.Grid {
		if blocks < 1 || blocks > p.Global[d] {
			return 0, 0, fmt.Errorf("grid has %d blocks in dimension %d; it must have from 1 to the %d sites of global", blocks, d+1, p.Global[d])
		}
		ranks *= blocks
	}
	bytes, fits := mulAdd(sites, p.Element, MaxExtent) // with room to round up to whole extents
	switch {
	case ranks > MaxRanks:
		err = fmt.Errorf("grid has %d ranks; the limit is %d", ranks, MaxRanks)
	case p.Element < 1:
		err = errors.New("element must be at least 1 byte")
	case !fits:
		err = fmt.Errorf("global is too large: with an element of %d bytes the array's size overflows", p.Element)
	case p.RanksPerNode < 1:
		err = errors.New("ranks per node must be at least 1")
	}
	return ranks, bytes - MaxExtent, err
}

// rowRun returns the length of the runs that the ranks differing in the k fastest dimensions hold together.
func (p Pattern) rowRun(k int) int64 {
	run := p.Element
	for d, n := range p.Global {
		if d >= k && p.Grid[d] > 1 {
			return run * ceilDiv(n, p.Grid[d])
		}
		run *= n
	}
	return run
}

// rowsTraffic estimates the bytes whose writer is not their owner under the rows placement.
func (p Plan) rowsTraffic(extent int64) int64 {
	rows, step := &Rows{Global: p.Global, Grid: p.Grid, Element: p.Element}, int64(1)
	for _, blocks := range p.Grid {
		rows.RankStep, step = append(rows.RankStep, step), step*blocks
	}
	var remote float64
	for i := range uint64(trafficSamples) {
		off := fraction(i*goldenRatio, p.FileBytes)
		rank, site := int64(0), off/p.Element
		for d, n := range p.Global {
			c, _, _ := rows.block(d, site%n)
			rank, site = rank+c*rows.RankStep[d], site/n
		}
		if owner, _ := rows.owner(off/extent, extent, int(p.Nodes)); int64(owner) != partOf(p.Ranks, p.Nodes, rank) {
			remote++
		}
	}
	return int64(remote / trafficSamples * float64(p.FileBytes))
}
