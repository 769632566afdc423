package lustre_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/backing/lustre"
	"github.com/lexfs/lexfs/internal/state"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
	"github.com/lexfs/lexfs/layout"
	"github.com/lexfs/lexfs/shuffle"
)

// A node is one daemon's engine, on its own client of the fake.
type node struct {
	*shuffle.Node
	wire    *wire.Endpoint
	backing *backing.Dir
}

func (f *fake) startJob(t *testing.T, s lustre.Striping) (nodes []node) {
	t.Helper()
	const memory = 128 * mib
	network, records := new(wiretest.Memory), must(backing.OpenDir(t.TempDir(), backing.Options{}))
	attempt := must(state.Begin(records, "job"))
	t.Cleanup(func() { attempt.Close(); records.Close() })
	for i := range s.Nodes {
		e := must(wire.Listen(wire.Config{Node: i, Nodes: s.Nodes, Secret: []byte("secret"), Listen: "memory", Network: network,
			PeerTimeout: time.Minute, Receive: shuffle.ReceiveShare(memory)}))
		dir := f.mount(t, i, s)
		journal := must(attempt.OpenJournal(dir, i))
		n := must(shuffle.New(shuffle.Config{Node: i, Nodes: s.Nodes, Wire: e, Backing: dir, Journal: journal, Memory: memory, Extent: s.Extent}))
		t.Cleanup(func() { e.Close(); n.Close(); journal.Close(false) })
		nodes = append(nodes, node{n, e, dir})
	}
	for _, n := range nodes {
		for i, peer := range nodes {
			n.wire.SetPeer(i, peer.wire.Addr())
		}
	}
	return nodes
}

func TestJobWritesWithoutConflicts(t *testing.T) {
	const nodes, run = 3, 100_000
	want := make([]byte, 16*mib)
	must(rand.NewChaCha8([32]byte{}).Read(want))
	for name, c := range map[string]struct {
		directory []byte
		direct    bool
	}{
		"lexfs's own layout":       {},
		"a user's wide layout":     {directory: body(128*kib, 12, "")},
		"fewer objects than nodes": {body(mib, 2, ""), true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFake(t)
			f.plant("user", c.directory)
			var wg sync.WaitGroup
			job := f.startJob(t, lustre.Striping{Nodes: nodes, Extent: 256 * kib})
			handles := make([]*shuffle.Handle, nodes)
			for i, n := range job {
				handles[i] = must(n.Open("file", unix.O_WRONLY|unix.O_CREAT, 0o600, shuffle.OpenOptions{}))
			}
			for i, h := range handles {
				wg.Go(func() {
					for off := i * run; off < len(want); off += nodes * run {
						if err := h.Write(layout.Identity, int64(off), want[off:min(off+run, len(want))]); err != nil {
							t.Error(err)
							return
						}
					}
				})
			}
			wg.Wait()
			for _, h := range handles {
				if err := errors.Join(h.Close(), h.Sync(), h.Release()); err != nil {
					t.Fatal(err)
				}
			}
			if !bytes.Equal(must(os.ReadFile(f.root+"/user/file")), want) {
				t.Error("the file differs")
			}
			if f.conflicts != 0 || (f.directBytes > 0) != c.direct {
				t.Errorf("%d conflicts, %d bytes written direct", f.conflicts, f.directBytes)
			}
		})
	}
}
