package blocks

import (
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/checkpoint"
	"github.com/lexfs/lexfs/internal/checkpoint/rules"
	"github.com/lexfs/lexfs/internal/process"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
	"github.com/lexfs/lexfs/shuffle"
)

func TestAWriterRegistersOnceAndSignsOffOnce(t *testing.T) {
	rule := small()
	r, err := rules.Parse([]byte(rule.Text()), os.LookupEnv)
	must(t, err)
	dir, err := backing.OpenDir(t.TempDir(), backing.Options{})
	must(t, err)
	defer dir.Close()
	var (
		calls   atomic.Int64
		network wiretest.Memory
		wires   [2]*wire.Endpoint
		mounts  [2]*checkpoint.Mount
	)
	for i := range wires {
		wires[i], err = wire.Listen(wire.Config{Job: "job", Node: i, Nodes: 2, Secret: []byte("in one process"), Listen: "memory", Network: &network,
			PeerTimeout: time.Hour, Trace: func(_ int, method string) {
				if strings.HasPrefix(method, "combined") || strings.HasPrefix(method, "checkpoint.") {
					calls.Add(1)
				}
			}})
		must(t, err)
		node, err := shuffle.New(shuffle.Config{Node: i, Nodes: 2, Wire: wires[i], Backing: dir, Memory: 64 << 20, Extent: 4096})
		must(t, err)
		defer func() { _ = errors.Join(wires[i].Close(), node.Close()) }() // the dumps are left unfinished
		mounts[i] = checkpoint.NewMount(checkpoint.MountConfig{Rules: r, Node: node, Wire: wires[i], Backing: dir, Job: "job", Processes: process.NewTable("")})
	}
	wires[0].SetPeer(1, wires[1].Addr())
	wires[1].SetPeer(0, wires[0].Addr())
	m, data := mounts[1-wires[0].Home(r.Arrays[0].File.String(), 0)], job{rule: rule}.block(1, 0)

	for _, flags := range []int{os.O_CREATE | os.O_WRONLY, replace, os.O_WRONLY} {
		calls.Store(0)
		b, err := m.Open("b.x.0", flags, 0o644, 0)
		must(t, err)
		for off := 0; off < len(data); off += 100 {
			_, writeErr := b.WriteAt(data[off:min(off+100, len(data))], int64(off))
			_, statErr := b.Stat()
			must(t, writeErr, statErr)
		}
		if must(t, b.Sync(), b.Close(0, false), b.Close(0, false), b.Release()); calls.Load() != 2 {
			t.Errorf("with flags %#x a block took %d calls to its home", flags, calls.Load())
		}
	}
}
