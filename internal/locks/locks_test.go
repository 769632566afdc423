package locks

import (
	"errors"
	"math"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rs/zerolog"
	"go.uber.org/goleak"
	"pgregory.net/rapid"

	"github.com/lexfs/lexfs/internal/wire"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func startJob(t *testing.T, nodes int, change func(*wire.Config)) []*Table {
	t.Helper()
	var tables []*Table
	for node := range nodes {
		c := wire.Config{Job: "job", Node: node, Nodes: nodes, Secret: []byte("a secret for the test's job"),
			Listen: "127.0.0.1:0", PeerTimeout: time.Minute, Log: zerolog.Nop()}
		if change != nil {
			change(&c)
		}
		e, err := wire.Listen(c)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { e.Close() })
		tables = append(tables, New(e))
	}
	for _, table := range tables {
		for node, other := range tables {
			table.wire.SetPeer(node, other.wire.Addr())
		}
	}
	return tables
}

func keyAt(table *Table, home int) (k Key) {
	for table.home(k) != home {
		k.Ino++
	}
	return k
}

func whole(mode Mode, owner uint64) Lock {
	return Lock{Mode: mode, End: math.MaxInt64, Owner: owner, Handle: owner}
}

func flock(mode Mode, owner uint64) Lock {
	l := whole(mode, owner)
	l.Flock = true
	return l
}

func expect(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

// queue starts a wait, and returns once the home has queued it.
func queue(t *testing.T, from, home *Table, k Key, l Lock, cancel <-chan struct{}) <-chan error {
	t.Helper()
	issued := func() ticket {
		home.hosted.mu.Lock()
		defer home.hosted.mu.Unlock()
		return home.hosted.last
	}
	before, outcome := issued(), make(chan error, 1)
	go func() { outcome <- from.Wait(k, l, cancel) }()
	for issued() == before {
		select {
		case err := <-outcome:
			t.Fatalf("the request did not wait: %v", err)
		case <-time.After(time.Millisecond):
		}
	}
	return outcome
}

func expectEmpty(t *testing.T, tables []*Table) {
	t.Helper()
	for node, table := range tables {
		table.hosted.mu.Lock()
		if n := len(table.taken) + len(table.hosted.files) + len(table.hosted.tickets); n > 0 {
			t.Errorf("node %d still has %d records", node, n)
		}
		table.hosted.mu.Unlock()
	}
}

func TestRangesAgreeWithOneModeForEachByte(t *testing.T) {
	table := startJob(t, 1, nil)[0]
	rapid.Check(t, func(t *rapid.T) {
		const owners, size = 3, 12
		var model [owners][size]Mode
		defer func() {
			for handle := range uint64(2) {
				_ = table.Release(Key{}, handle)
			}
		}()
		for range 40 {
			l := Lock{Mode: Mode(rapid.IntRange(0, 2).Draw(t, "mode")), Owner: rapid.Uint64Range(0, owners-1).Draw(t, "owner"),
				Start: rapid.Uint64Range(0, size-1).Draw(t, "start"), Handle: rapid.Uint64Range(0, 1).Draw(t, "handle")}
			l.End = rapid.Uint64Range(l.Start, size-1).Draw(t, "end")
			var want error
			for owner, modes := range model {
				strongest := slices.Max(modes[l.Start : l.End+1])
				if uint64(owner) != l.Owner && min(strongest, l.Mode) != Unlock && max(strongest, l.Mode) == Exclusive {
					want = syscall.EAGAIN
				}
			}
			found, err := table.Test(Key{}, l)
			if err != nil || (found.Mode != Unlock) != (want != nil) {
				t.Fatalf("testing %+v found %+v, %v", l, found, err)
			}
			for at := found.Start; found.Mode != Unlock && at <= found.End; at++ {
				if model[found.Owner][at] != found.Mode {
					t.Fatalf("nobody holds %+v", found)
				}
			}
			if err := table.Try(Key{}, l); !errors.Is(err, want) {
				t.Fatalf("%+v: got %v, want %v", l, err, want)
			}
			for at := l.Start; want == nil && at <= l.End; at++ {
				model[l.Owner][at] = l.Mode
			}
		}
	})
	expectEmpty(t, []*Table{table})
}

func TestOwnersOnDifferentNodesAreDifferent(t *testing.T) {
	job := startJob(t, 3, nil)
	k := keyAt(job[0], 2)
	held := whole(Exclusive, 7)
	held.Pid = 1234
	expect(t, "first", job[0].Try(k, held), nil)
	expect(t, "the same token elsewhere", job[1].Try(k, held), syscall.EAGAIN)
	expect(t, "flock beside fcntl", job[1].Try(k, flock(Exclusive, 8)), nil)
	for node, pid := range []uint32{1234, 0} {
		if found, err := job[node].Test(k, whole(Shared, 9)); err != nil || found.Mode != Exclusive || found.Pid != pid {
			t.Errorf("node %d found %+v, %v", node, found, err)
		}
	}
	waiter := queue(t, job[1], job[2], k, held, nil)
	expect(t, "closing another descriptor", job[0].Flush(k, 99, 7), nil)
	expect(t, "waiter", <-waiter, nil)
	expect(t, "release", errors.Join(job[1].Release(k, 7), job[1].Release(k, 8)), nil)
	expectEmpty(t, job)
}

func TestCancelledWaitHoldsNothing(t *testing.T) {
	job := startJob(t, 2, nil)
	k, cancel := keyAt(job[0], 0), make(chan struct{})
	expect(t, "first", job[0].Try(k, whole(Exclusive, 1)), nil)
	waiter := queue(t, job[1], job[0], k, whole(Shared, 2), cancel)
	close(cancel)
	expect(t, "cancelled while waiting", <-waiter, syscall.EINTR)
	expect(t, "cancelled beforehand", job[1].Wait(k, whole(Shared, 2), cancel), syscall.EINTR)
	expect(t, "release", job[0].Release(k, 1), nil)
	expectEmpty(t, job)
}

func TestTwoReadersCanBothUpgradeAnFlock(t *testing.T) {
	job := startJob(t, 2, nil)
	k := keyAt(job[0], 0)
	expect(t, "readers", errors.Join(job[0].Try(k, flock(Shared, 1)), job[1].Try(k, flock(Shared, 1))), nil)
	waiter := queue(t, job[0], job[0], k, flock(Exclusive, 1), nil)
	expect(t, "second upgrade", job[1].Wait(k, flock(Exclusive, 1), nil), nil)
	expect(t, "unlock", job[1].Try(k, flock(Unlock, 1)), nil)
	expect(t, "first upgrade", <-waiter, nil)
}

func TestTryWaitsOnlyForAHolderThatHasClosed(t *testing.T) {
	job := startJob(t, 2, nil)
	k := keyAt(job[0], 0)
	expect(t, "first", job[0].Try(k, flock(Exclusive, 1)), nil)
	expect(t, "while open", job[1].Try(k, flock(Exclusive, 2)), syscall.EAGAIN)
	if job[0].hosted.last != 0 {
		t.Error("the request was queued although the holder had closed nothing")
	}
	expect(t, "closing a duplicate", job[0].Flush(k, 1, 50), nil)
	expect(t, "with no release to come", job[1].Try(k, flock(Exclusive, 2)), syscall.EAGAIN)

	job[0].hosted.change(k, func(f *file) { f.locks[0].flushed = time.Now().Add(time.Hour) })
	defer time.AfterFunc(20*time.Millisecond, func() { _ = job[0].Release(k, 1) }).Stop()
	expect(t, "with a late release", job[1].Try(k, flock(Exclusive, 2)), nil)
}

func TestDeathWakesWaiters(t *testing.T) {
	for name, dead := range map[string]int{"holder": 0, "home": 2} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			job := startJob(t, 3, func(c *wire.Config) { c.PeerTimeout = 3 * time.Second })
			k := keyAt(job[0], 2)
			expect(t, "first", job[0].Try(k, whole(Exclusive, 1)), nil)
			waiter := queue(t, job[1], job[2], k, whole(Exclusive, 1), nil)
			job[dead].wire.Close()
			defer job[dead].hosted.peerDied(1) // a dead process would have taken its handlers along
			expect(t, "waiter", <-waiter, syscall.EIO)
			if name == "holder" {
				expect(t, "afterwards", job[1].Try(k, whole(Exclusive, 1)), nil)
			}
		})
	}
}

func TestExclusionSurvivesDroppedConnectionsAndCancellations(t *testing.T) {
	var mu sync.Mutex
	var inside int
	network := wiretest.NewFlaky(1, 8<<10)
	job := startJob(t, 3, func(c *wire.Config) { c.Network = network })
	defer func() {
		if network.Cuts() == 0 {
			t.Error("no connection was cut")
		}
	}()
	enter := func(n int) {
		mu.Lock()
		defer mu.Unlock()
		if inside += n; inside > 1 {
			t.Error("two holders at once")
		}
	}
	cancelled := make(chan struct{})
	close(cancelled)
	var all sync.WaitGroup
	for owner := range uint64(6) {
		all.Go(func() {
			table := job[owner%3]
			for round := range 30 {
				err := table.Wait(Key{}, whole(Exclusive, owner), []chan struct{}{nil, cancelled}[round%2])
				if err == nil {
					enter(1)
					time.Sleep(100 * time.Microsecond)
					enter(-1)
					err = table.Flush(Key{}, owner, owner)
				}
				if err != nil && !errors.Is(err, syscall.EINTR) {
					t.Error(err)
				}
			}
		})
	}
	all.Wait()
	expectEmpty(t, job)
}

func TestLimits(t *testing.T) {
	table := startJob(t, 1, nil)[0]
	for _, l := range []Lock{{Mode: 3}, {Mode: Shared, Start: 2, End: 1}, {Mode: Shared, End: math.MaxUint64}} {
		expect(t, "malformed lock", table.Try(Key{}, l), syscall.EINVAL)
	}
	table.hosted.change(Key{}, func(f *file) {
		for i := range uint64(maxRanges) {
			f.locks = append(f.locks, held{Lock: Lock{Mode: Shared, Start: 2 * i, End: 2 * i}})
		}
	})
	expect(t, "one range too many", table.Try(Key{}, Lock{Mode: Shared, Start: 1 << 40, End: 1 << 40}), syscall.ENOLCK)
	expect(t, "flock", table.Try(Key{}, flock(Shared, 1)), nil)
	expect(t, "unlocking", table.Try(Key{}, whole(Unlock, 0)), nil)
}
