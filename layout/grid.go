package layout

import (
	"errors"
	"fmt"
	"math/big"
	"slices"
)

// BestGrid returns the process grid with the least surface between blocks, by exact search. Among equals,
// the earlier dimensions get the more ranks.
func BestGrid(global []int64, ranks int64) ([]int64, error) {
	sites, err := countSites(global)
	if err != nil {
		return nil, err
	}
	if ranks < 1 || ranks > MaxRanks {
		return nil, fmt.Errorf("ranks is %d; it must be from 1 to %d", ranks, MaxRanks)
	}

	// Each cut across a dimension adds one cross-section of the array, whatever the other dimensions do.
	// So the best grid for n ranks extends the best for n/p ranks in the later dimensions.
	type choice struct {
		grid    []int64
		surface *big.Int
	}
	factors := divisors(ranks)
	best := map[int64]choice{1: {surface: new(big.Int)}}
	for _, length := range slices.Backward(global) {
		later := best
		best = map[int64]choice{}
		for _, p := range factors {
			if p > length {
				break
			}
			cuts := big.NewInt((p - 1) * (sites / length))
			for n, rest := range later {
				if ranks/p%n != 0 {
					continue
				}
				surface := new(big.Int).Add(cuts, rest.surface)
				if rival, ok := best[n*p]; !ok || surface.Cmp(rival.surface) <= 0 {
					best[n*p] = choice{append([]int64{p}, rest.grid...), surface}
				}
			}
		}
	}
	found, ok := best[ranks]
	if !ok {
		return nil, fmt.Errorf("no grid of %d ranks fits the array %v: every way to factor it puts more blocks than sites in some dimension; try another number of ranks", ranks, global)
	}
	return found.grid, nil
}

func countSites(global []int64) (int64, error) {
	if len(global) == 0 || len(global) > MaxDepth {
		return 0, fmt.Errorf("global has %d dimensions; give 1 to %d", len(global), MaxDepth)
	}
	sites := int64(1)
	for d, n := range global {
		if n < 1 {
			return 0, fmt.Errorf("global has %d sites in dimension %d; it needs at least 1", n, d+1)
		}
		var ok bool
		if sites, ok = mulAdd(sites, n, 0); !ok {
			return 0, errors.New("global is too large: the number of sites overflows")
		}
	}
	return sites, nil
}

// divisors returns those of n in ascending order.
func divisors(n int64) []int64 {
	var all []int64
	for p := int64(1); p*p <= n; p++ {
		if n%p == 0 {
			all = append(all, p, n/p)
		}
	}
	slices.Sort(all)
	return slices.Compact(all)
}
