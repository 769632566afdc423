package storage

import (
	"os"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/backing"
	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
	"github.com/lexfs/lexfs/shuffle/internal/proto"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// record is a file whose keeper is node 0.
type record struct{ info proto.Info }

func (r *record) Info() *proto.Info           { return &r.info }
func (r *record) Attach() (proto.Info, error) { return r.info, nil }
func (r *record) Fail(err error) error        { return err }

// spy counts the writes of any kind to a backing file, and those on top of a cache from an earlier epoch.
type spy struct {
	backing.File
	fresh         atomic.Bool
	writes, stale atomic.Int32
}

func (s *spy) DropCache() { s.fresh.Store(true) }

func (s *spy) WriteAt(p []byte, off int64) (int, error) {
	if s.writes.Add(1); !s.fresh.Load() {
		s.stale.Add(1)
	}
	return s.File.WriteAt(p, off)
}

func (s *spy) WriteBulk(p []byte, off int64) (int, error)   { return s.WriteAt(p, off) }
func (s *spy) WriteDirect(p []byte, off int64) (int, error) { return s.WriteAt(p, off) }

func TestNothingIsWrittenOverAStaleCache(t *testing.T) {
	dir, network := t.TempDir(), new(wiretest.Memory)
	var tables []*Table
	for node := range 2 {
		e := must(wire.Listen(wire.Config{Job: "test", Node: node, Nodes: 2, Secret: []byte("secret"), Listen: "memory", Network: network}))
		defer e.Close()
		tables = append(tables, NewTable(must(backing.OpenDir(dir, backing.Options{})), e))
		e.SetPeer(0, tables[0].wire.Addr())
	}
	b, access, st, err := tables[0].Open("f", unix.O_RDWR|unix.O_CREAT, 0o644)
	if err != nil {
		t.Fatal(err)
	}
	r, s := &record{proto.Info{Ino: st.Ino, Path: "f", Epoch: 1}}, &spy{File: b}
	keeper, other := tables[0].NewFile(r), tables[1].NewFile(r)
	defer keeper.Close()
	defer other.Close()
	if err := keeper.Adopt(s, access); err != nil {
		t.Fatal(err)
	}
	overwrite := func(when string, f *File) {
		t.Helper()
		s.fresh.Store(false)
		must(f.WriteAt([]byte("new"), 0, false))
		if writes, stale := s.writes.Swap(0), s.stale.Swap(0); writes != 1 || stale != 0 {
			t.Errorf("%s: %d writes, %d of them over a stale cache", when, writes, stale)
		}
	}
	overwrite("in the first epoch", keeper)
	r.info.Epoch++
	overwrite("in the next", keeper)

	// Node 1 has dropped its own cache. Once it cannot open the file, it must drop the keeper's.
	must(other.ReadAt(make([]byte, 1), 0))
	if err := os.Rename(dir+"/f", dir+"/g"); err != nil {
		t.Fatal(err)
	}
	overwrite("through the keeper", other)
}
