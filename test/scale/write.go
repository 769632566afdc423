package main

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/rs/zerolog"
	"gonum.org/v1/gonum/floats"

	"github.com/lexfs/lexfs/internal/benchmark/cluster"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/internal/benchmark/ranks"
	"github.com/lexfs/lexfs/internal/report"
	"github.com/lexfs/lexfs/mountctl"
)

const element, extent = 576, 4 << 20

// sizes gives the numbers of nodes that the flags ask for, or else the usual ones.
func (o options) sizes(usual ...int) []int {
	if o.nodes != nil {
		return o.nodes
	}
	return usual
}

// shape gives each rank the block that the flags ask for, or else the usual one.
func (o options) shape(ranks int, usual ...int64) lattice.Shape {
	if o.block != nil {
		usual = o.block
	}
	grid := lattice.StandardGrid(ranks)
	return lattice.Shape{Global: lattice.Tile(usual, grid), Grid: grid, Element: element}
}

// write is the record of one job, in which all ranks wrote one file.
type write struct {
	bytes         int64
	join, leave   time.Duration
	span          ranks.Span    // until the file was durable
	before, after []report.Node // around the span
	asking        []report.Node // straight after those: the difference is what a snapshot itself costs
}

// write runs a job, calls then while it is still mounted, and verifies the backing file.
func (o options) write(ctx context.Context, nodes int, shape lattice.Shape, method ranks.Method, then func(*cluster.Job) error) (w write, err error) {
	if err := shape.Check(); err != nil {
		return w, err
	}
	cl, err := cluster.New(ctx, cluster.Config{Plan: mountctl.Plan{
		Binary: o.lexfs, Backing: o.dir, LocalNodes: nodes, PeerTimeout: o.patience, Log: log.Level(zerolog.WarnLevel),
		Flags: slices.Concat([]string{"--memory=32MiB"}, o.flags),
	}}, 0)
	if err != nil {
		return w, err
	}
	if err := cl.Open("lexfs-scale-"); err != nil {
		return w, err
	}
	defer cl.Close()
	rules, place := cl.Path(0, "rules.toml"), cl.Ranks(shape)
	if err := os.WriteFile(rules, []byte(shape.Rules()), 0o644); err != nil {
		return w, err
	}
	group, err := ranks.Start(ctx, place)
	if err != nil {
		return w, err
	}
	defer group.Close()
	backing := func(rank int) string { return cl.Path(place.Node(rank), lattice.FileName) }
	if _, err := group.Do(ctx, ranks.Fill, method, backing); err != nil {
		return w, err
	}

	began := time.Now()
	job, err := cl.Mount(ctx, "", "--rules="+rules)
	if err != nil {
		return w, err
	}
	w.bytes, w.join, w.before = shape.Bytes(), time.Since(began), job.Status()
	w.span, err = group.Do(ctx, ranks.Store, method, func(rank int) string {
		return filepath.Join(job.Mounts[place.Node(rank)], method.Name(rank))
	})
	w.after, w.asking = job.Status(), job.Status()
	if err == nil && then != nil {
		err = then(job)
	}
	began = time.Now()
	_, stopped := job.Stop()
	w.leave = time.Since(began)
	if err := errors.Join(err, stopped); err != nil {
		return w, err
	}
	_, err = group.Do(ctx, ranks.Verify, ranks.Raw, backing)
	return w, err
}

func (w write) rate() float64 { return float64(w.bytes) / 1e6 / w.span.Wall.Seconds() }

// cpu is the nanoseconds that each daemon spent on the write.
func (w write) cpu() []float64 { return minus(each(w.after, cpu), each(w.before, cpu)) }

// messages is how many each node sent for the write.
func (w write) messages() []float64 {
	return minus(minus(each(w.after, sent), each(w.before, sent)), minus(each(w.asking, sent), each(w.after, sent)))
}

func sent(n report.Node) int64        { return n.Wire.MessagesSent }
func connections(n report.Node) int64 { return n.Wire.Connections }
func peakRSS(n report.Node) int64     { return n.PeakRSS }
func buffers(n report.Node) int64     { return n.Shuffle.MemoryUsed }
func cpu(n report.Node) int64         { return int64(n.CPU) }

// each gives a figure of every node, by index.
func each(nodes []report.Node, figure func(report.Node) int64) []float64 {
	figures := make([]float64, nodes[0].Nodes)
	for _, n := range nodes {
		figures[n.Node] = float64(figure(n))
	}
	return figures
}

func minus(a, b []float64) []float64 { return floats.SubTo(make([]float64, len(a)), a, b) }
