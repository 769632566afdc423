package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/page"
	"github.com/lexfs/lexfs/internal/benchmark/stats"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/layout"
)

const smallExtent = layout.MinExtent

// slabs gives each rank one extent.
func slabs(ranks int) lattice.Shape {
	return lattice.Shape{Global: []int64{smallExtent / 8, int64(ranks)}, Grid: []int64{1, int64(ranks)}, Element: 8}
}

// engines counts the calls of one checkpoint in jobs of each size, and models real nodes from the last.
func (o options) engines(ctx context.Context) (page.Page, error) {
	counts := page.Section{Title: "One checkpoint, until it is published: calls other than transfers",
		Table: [][]string{{"nodes", "ranks", "at the homes", "for each node", "of which"}}}
	var perNode float64
	for _, nodes := range o.sizes(128, 1024) {
		log.Info().Msg(page.Count(nodes, "node"))
		dir, err := os.MkdirTemp(strings.ReplaceAll(o.dir, "{node}", "0"), "lexfs-scale-")
		if err != nil {
			return page.Page{}, err
		}
		calls, err := countCheckpoint(dir, nodes, ranksPerNode)
		if err = errors.Join(err, os.RemoveAll(dir), ctx.Err()); err != nil {
			return page.Page{Sections: []page.Section{counts}}, err
		}
		var many []string
		for _, method := range slices.Sorted(maps.Keys(calls)) {
			if calls[method] >= nodes/2 {
				many = append(many, fmt.Sprint(method, " ", calls[method]))
			}
		}
		perNode = float64(calls.total()) / float64(nodes)
		counts.Table = append(counts.Table, []string{fmt.Sprint(nodes), fmt.Sprint(nodes * ranksPerNode), fmt.Sprint(calls.total()), stats.Round(perNode), strings.Join(many, ", ")})
	}
	each, err := o.timeCall(ctx)
	if err != nil {
		return page.Page{Sections: []page.Section{counts}}, err
	}
	p := o.machine.model(perNode, each)
	p.Sections = slices.Insert(p.Sections, 0, counts)
	return p, nil
}

// countCheckpoint writes a checkpoint and verifies it. The file's home, the checkpoint's, and the owner that leads
// the drain take turns, so it returns for each method the calls of whichever node had most.
func countCheckpoint(dir string, nodes, ranksEach int) (most callCounts, err error) {
	j, err := startEngines(dir, backing.Options{}, nodes, smallExtent, slabs(nodes*ranksEach))
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, j.close()) }()
	if err := j.together(j.ranks(), (*rank).createBlock, (*rank).write, (*rank).close); err != nil {
		return nil, err
	}
	most = callCounts{}
	for _, calls := range j.spent() {
		for method, n := range calls {
			if method != "shuffle.Write" && method != "shuffle.WriteBatch" {
				most[method] = max(most[method], n)
			}
		}
	}
	return most, errors.Join(j.verify(), j.finish())
}

var echo = wire.NewMethod[[]byte, []byte]("scale.echo")

// timeCall returns the CPU time of a small call at one of its ends, over loopback.
func (o options) timeCall(ctx context.Context) (_ time.Duration, err error) {
	var ends [2]*wire.Endpoint
	secret := []byte(rand.Text())
	for i := range ends {
		if ends[i], err = wire.Listen(wire.Config{Job: "calls", Node: i, Nodes: 2, Secret: secret, Listen: "127.0.0.1:0", PeerTimeout: time.Minute}); err != nil {
			return 0, err
		}
		defer ends[i].Close()
		echo.Serve(ends[i], func(_ int, b []byte) ([]byte, error) { return b, nil })
	}
	ends[0].SetPeer(1, ends[1].Addr())
	call := func() error { _, err := echo.Call(ends[0], 1, make([]byte, 256)); return err }
	// One at a time, since calls from different nodes cannot share a system call.
	used := processorTime()
	calls, err := keepSending(ctx, []sender{call}, o.span)
	return (processorTime() - used) / time.Duration(2*calls), err
}
