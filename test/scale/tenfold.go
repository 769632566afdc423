package main

import (
	"context"
	"fmt"
	"slices"

	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
	"github.com/lexfs/lexfs/internal/size"
)

// tenfold writes block files from 8 ranks on 4 nodes, in alternating order.
func (o options) tenfold(ctx context.Context) (page.Page, error) {
	type file struct {
		shape     lattice.Shape
		rate, rss stats.Series
	}
	small, large := &file{shape: o.shape(8, 8, 8, 16, 64)}, &file{shape: o.shape(8, 8, 8, 16, 64)}
	large.shape.Global[3] *= 10
	order := []*file{small, large}
	for round := range o.repeat {
		for _, f := range order {
			log.Info().Msgf("round %d of %d: %s", round+1, o.repeat, size.Format(f.shape.Bytes()))
			w, err := o.write(ctx, 4, f.shape, ranks.Blocks, nil)
			if err != nil {
				return page.Page{}, err
			}
			f.rate.Add(w.rate())
			f.rss.Add(slices.Max(each(w.after, peakRSS)) / mebibyte)
		}
		slices.Reverse(order)
	}
	table := [][]string{{"array", "file", "durable MB/s", "greatest peak RSS, MiB"}}
	for _, f := range []*file{small, large} {
		table = append(table, []string{lattice.Dots(f.shape.Global), size.Format(f.shape.Bytes()), f.rate.String(), f.rss.String()})
	}
	return page.Page{
		Sections: []page.Section{{Title: "Block files on 4 nodes: median (least-greatest)", Table: table}},
		Verdict: fmt.Sprintf("Ten times the file has %.2f times the speed and %.2f times the peak RSS.",
			large.rate.Median/small.rate.Median, large.rss.Median/small.rss.Median),
	}, nil
}
