package main

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/benchmark/lattice"
	"github.com/lexfs/lexfs/layout"
)

// columns gives each rank a run in every extent, and has an extent for each rank.
func columns(ranks int) lattice.Shape {
	return lattice.Shape{Global: []int64{int64(smallExtent / 8 / ranks * ranks), int64(ranks)}, Grid: []int64{int64(ranks), 1}, Element: 8}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func start(t *testing.T, o backing.Options, nodes int, shape lattice.Shape) *engines {
	t.Helper()
	j, err := startEngines(t.TempDir(), o, nodes, smallExtent, shape)
	check(t, err)
	t.Cleanup(func() { check(t, j.close()) })
	return j
}

// cost has ranks write one file, and returns the busiest node's calls. The order names their steps: those
// joined by "+" are taken by each rank in turn, as is one that ends in "+", and the others by all together.
func cost(t *testing.T, nodes int, shape lattice.Shape, open step, order string) callCounts {
	t.Helper()
	j := start(t, backing.Options{}, nodes, shape)
	ranks, named := j.ranks(), map[string]step{"open": open, "write": (*rank).write, "sync": (*rank).sync, "close": (*rank).close}
	for phase := range strings.FieldsSeq(order) {
		var steps []step
		for name := range strings.SplitSeq(strings.TrimSuffix(phase, "+"), "+") {
			steps = append(steps, named[name])
		}
		if strings.Contains(phase, "+") {
			check(t, j.inTurn(ranks, steps...))
		} else {
			check(t, j.together(ranks, steps...))
		}
	}
	check(t, j.finish())
	check(t, j.verify())
	return busiest(j.spent())
}

var ways = map[string]step{"blocks": (*rank).createBlock, "a shared file": (*rank).createShared}

func TestANodeSpeaksOnce(t *testing.T) {
	const nodes, order = 16, "open write close"
	for name, open := range ways {
		one, many := cost(t, nodes, slabs(nodes), open, order), cost(t, nodes, slabs(16*nodes), open, order)
		t.Logf("%s: %d messages with one rank a node, %d with 16\n%v\n%v", name, one.total(), many.total(), one, many)
		// How many of the checkpoint's own calls share a message depends on timing, so package wire tests that.
		maps.DeleteFunc(many, func(method string, _ int) bool { return !strings.HasPrefix(method, "shuffle.") })
		if one.total() > 160 || many.total() > 2*one.total() {
			t.Errorf("%s: want at most 160, and twice as many", name)
		}
	}
}

// ranAgainWithoutRace runs a test in a build without the race detector, if this one has it. Thousands of
// connections would take minutes.
func ranAgainWithoutRace(t *testing.T) bool {
	t.Helper()
	if info, ok := debug.ReadBuildInfo(); !ok || !slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		return false
	}
	again := exec.Command("go", "test", "-race=false", "-trimpath", "-vet=off", "-count=1", "-run=^"+t.Name()+"$")
	again.Env = append(os.Environ(), "CGO_ENABLED=0")
	if out, err := again.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
	return true
}

func TestMessagesGrowNoFasterThanNodes(t *testing.T) {
	if ranAgainWithoutRace(t) {
		return
	}
	const blocks, shared = "blocks", "a shared file"
	for _, c := range []struct {
		order, way string
		shape      func(int) lattice.Shape
	}{
		{"open write sync close", blocks, slabs},
		{"open+write+close", blocks, slabs},
		{"open+write sync+ close+", blocks, slabs},
		{"open write sync close", shared, slabs},
		{"open+write+close", shared, slabs},
		{"open+write sync+ close+", shared, slabs},
		{"open write+close", shared, columns},
		{"open+write+sync+close", blocks, columns},
		{"open write+sync close", shared, columns},
	} {
		var total []int
		var last callCounts
		for _, nodes := range []int{4, 16, 48} {
			t.Run(fmt.Sprint(c.way, "/", c.order, "/", nodes), func(t *testing.T) {
				last = cost(t, nodes, c.shape(nodes), ways[c.way], c.order)
				total = append(total, last.total())
			})
		}
		t.Logf("%s, %s: %d", c.way, c.order, total)
		if len(total) == 3 && (float64(total[2])/47 > 1.5*float64(total[1])/15 || total[2] > 24*47) {
			t.Errorf("the busiest of 48 nodes: %v", last)
		}
	}
}

func (r *rank) createOwn() error {
	if err := r.openFile(fmt.Sprint("own.", r.index), unix.O_WRONLY|unix.O_CREAT|unix.O_TRUNC); err != nil {
		return err
	}
	_, err := r.shared.Stat() // for the reply to FUSE
	return err
}

func TestAFileForEachRankStaysOnItsNode(t *testing.T) {
	const nodes, size = 8, 64 * smallExtent
	j := start(t, backing.Options{}, nodes, slabs(2*nodes))
	write := func(r *rank) error { return r.shared.Write(layout.Identity, 0, make([]byte, size)) }
	check(t, j.together(j.ranks(), (*rank).createOwn, write, (*rank).close))
	check(t, j.finish())
	var sent int64
	for _, n := range j.nodes {
		sent += n.wire.Stats().BytesSent
	}
	share := float64(sent) / (2 * nodes * size)
	if t.Logf("%.2f%% of the bytes crossed the network", 100*share); share > 0.05 {
		t.Error("want at most 5%")
	}
}

func TestASmallFileIsCheap(t *testing.T) {
	const nodes, files = 8, 40
	var mu sync.Mutex
	ops := map[backing.Op]int{}
	j := start(t, backing.Options{Fault: func(op backing.Op, _ string) error {
		mu.Lock()
		defer mu.Unlock()
		ops[op]++
		return nil
	}}, nodes, slabs(nodes))
	writer, remote := j.ranks()[0], 0
	for writer.index = range files {
		check(t, writer.createOwn())
		if writer.wire.Home("", writer.shared.Ino()) != 0 {
			remote++
		}
		check(t, writer.shared.Write(layout.Identity, 0, []byte("small")))
		check(t, writer.close())
	}
	check(t, j.finish())
	calls := j.spent()[0]
	t.Logf("%d files, %d with their home on another node: %v; on the backing %v", files, remote, calls, ops)
	if calls.total() > 6*remote {
		t.Error("want at most 6 calls for each")
	}
	maps.DeleteFunc(ops, func(op backing.Op, n int) bool {
		return n <= files*map[backing.Op]int{backing.OpOpen: 1, backing.OpStat: 3, backing.OpWrite: 1, backing.OpSync: 1, backing.OpClose: 2}[op]
	})
	if len(ops) > 0 {
		t.Errorf("too many of %v", ops)
	}
}

func TestAThousandNodesWriteACheckpoint(t *testing.T) {
	if ranAgainWithoutRace(t) {
		return
	}
	const nodes = 1024
	calls, err := countCheckpoint(t.TempDir(), nodes, 1)
	check(t, err)
	if t.Log(calls); calls.total() > 14*nodes {
		t.Error("want at most 14 calls at the homes for each node")
	}
}

func TestRanksThatWroteNothingShareASync(t *testing.T) {
	const nodes, ranks = 2, 16
	var syncs atomic.Int32
	j := start(t, backing.Options{Fault: func(op backing.Op, _ string) error {
		if op == backing.OpSync {
			syncs.Add(1)
		}
		return nil
	}}, nodes, slabs(ranks))
	all := j.ranks()
	expect := func(want int32, why string) {
		t.Helper()
		check(t, j.inTurn(all, (*rank).sync))
		if got := syncs.Swap(0); got != want {
			t.Errorf("%d syncs of the backing, want %d: %s", got, want, why)
		}
	}
	check(t, j.inTurn(all, (*rank).createShared))
	expect(nodes, "each node's first")
	expect(0, "nothing has changed")
	check(t, errors.Join(all[1].close(), all[1].createShared(), all[0].write()))
	expect(1, "that of the one owner")
	check(t, errors.Join(all[1].shared.Inode().Chmod(0o600), all[1].sync()))
	if syncs.Load() != 1 {
		t.Error("a new mode was not synced")
	}
	check(t, j.inTurn(all, (*rank).close))
}
