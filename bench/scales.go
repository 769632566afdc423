package bench

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/benchmark"
	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/exit"
	"github.com/lexfs/lexfs/internal/site"
	"github.com/lexfs/lexfs/internal/size"
)

// Each rank is a process with a connection to this one.
const (
	maxRanks        = 1 << 16
	maxRanksPerHost = 1 << 10
)

var standardBlock = []int64{8, 8, 16, 64}

// defaultNodes is how many to simulate: four, unless the grid has fewer ranks.
func defaultNodes(c benchmark.Config) int {
	nodes := int64(4)
	if c.Shape.Grid != nil {
		nodes = min(nodes, ranksIn(c.Shape.Grid))
	}
	return int(nodes)
}

// ranksIn stops counting above maxRanks.
func ranksIn(grid []int64) int64 {
	ranks := int64(1)
	for _, parts := range grid {
		ranks = min(ranks*min(parts, maxRanks+1), maxRanks+1)
	}
	return ranks
}

// chooseShape fills in what the user left out. The nodes are simulated unless spread.
func chooseShape(c benchmark.Config, nodes int64, spread bool) (s lattice.Shape, err error) {
	s = c.Shape
	each, most := 2, int64(maxRanksPerHost)
	if spread {
		each, most = 8, min(nodes*maxRanksPerHost, maxRanks)
	}
	ranks := ranksIn([]int64{nodes, int64(cmp.Or(c.RanksPerNode, each))})
	if s.Grid != nil {
		ranks = ranksIn(s.Grid)
	}
	switch {
	case ranks > most:
		return s, fmt.Errorf("too many ranks: the benchmark runs at most %d on a machine and %d in all", maxRanksPerHost, maxRanks)
	case c.RanksPerNode > 0 && ranks != nodes*int64(c.RanksPerNode):
		return s, fmt.Errorf("the grid %s has %d ranks, not %d on each of %d nodes", lattice.Dots(s.Grid), ranks, c.RanksPerNode, nodes)
	case ranks < nodes, spread && ranks%nodes != 0:
		return s, fmt.Errorf("the %d ranks of the grid %s cannot be spread evenly over %d nodes", ranks, lattice.Dots(s.Grid), nodes)
	case s.Grid == nil:
		if s.Grid = lattice.StandardGrid(int(ranks)); s.Global == nil || s.Check() == nil {
			break
		}
		if s.Grid, err = lattice.ChooseGrid(s.Global, int(ranks)); err != nil {
			return s, fmt.Errorf("%w: give --grid", err)
		}
	}
	if s.Global == nil {
		if len(s.Grid) != len(standardBlock) {
			return s, errors.New("a grid that does not have four dimensions needs --global too")
		}
		s.Global = lattice.Tile(standardBlock, s.Grid)
	}
	return s, s.Check()
}

// planScales lists the runs to make, smallest first. A scan divides the nodes by one prime at a time.
func planScales(c benchmark.Config, nodes int, spread bool) (scales []*scaleResult, err error) {
	shape, err := chooseShape(c, int64(nodes), spread)
	for err == nil {
		scales = slices.Insert(scales, 0, &scaleResult{Nodes: nodes, Ranks: shape.Ranks(), Shape: shape, Bytes: shape.Bytes()})
		if !c.Scan || nodes == 1 {
			return scales, nil
		}
		by := 2
		for nodes%by != 0 {
			by++
		}
		nodes /= by
		shape, err = shape.Shrink(by)
	}
	return nil, err
}

// fits refuses at once a lattice that would exhaust the memory or the disk.
func fits(cl *cluster.Cluster, s *scaleResult) error {
	held := s.Bytes
	if cl.Launcher != nil {
		held /= int64(s.Nodes)
	}
	// The batch script's node may be smaller than the ranks', but is nearly always one of them.
	if limit, _ := site.MemoryLimit(); limit > 0 && held > limit {
		return exit.Errorf(exit.Unable, "the ranks of one machine would hold %s and it has %s of memory: choose a smaller --global", size.Format(held), size.Format(limit))
	}
	if free := cl.Free(); free > 0 && s.Bytes > free {
		return exit.Errorf(exit.Unable, "the file needs %s and %s has %s free: choose a smaller --global", size.Format(s.Bytes), cl.Plan.Backing, size.Format(free))
	}
	return nil
}
