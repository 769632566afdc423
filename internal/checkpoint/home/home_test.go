package home

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"testing/synctest"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/checkpoint/spans"
)

// play runs a test in which synctest.Wait returns once all that can happen has happened.
func play(t *testing.T, test func(*world)) {
	synctest.Test(t, func(t *testing.T) { test(newWorld(t)) })
}

// A call runs beside the test.
type call struct {
	waiting, returned bool
	err               error
}

func (w *world) begin(do func(waiting func()) error) *call {
	c := new(call)
	go func() {
		c.err = do(func() { c.waiting = true })
		c.returned = true
	}()
	synctest.Wait()
	return c
}

// publish lets one generation through the gate.
func (w *world) publish(outcome error) {
	w.gate <- outcome
	synctest.Wait()
}

func TestTheLastSignOffWaitsForPublishingAndHearsOfItsError(t *testing.T) {
	play(t, func(w *world) {
		w.dump("", "x", 'a', 0, 1, 2)
		w.AwaitAll()
		w.gate = make(chan error)
		w.dump("", "x", 'b', 0, 1)
		last := w.open("", "x", 2).write('b', blockSize)
		last.Wait = true
		c := w.begin(func(waiting func()) error { return w.HandIn(2, last, waiting) })
		if !c.waiting || c.returned {
			t.Errorf("before publishing, the call is %+v", c)
		}
		if w.publish(unix.ENOSPC); !errors.Is(c.err, unix.ENOSPC) {
			t.Errorf("afterwards it is %+v", c)
		}
		w.wantFile("x", "aaa")
		w.end("no space")
	})
}

func TestRanksThatOutrunPublishingAreSlowedAndNotFailed(t *testing.T) {
	play(t, func(w *world) {
		w.gate = make(chan error)
		for range maxGenerations - 1 {
			w.dump("", "x", 'a', 0, 1, 2)
		}
		c := w.begin(func(func()) error {
			w.dump("", "x", 'b', 0, 1, 2)
			w.dump("", "x", 'c', 0, 1, 2)
			return nil
		})
		if c.returned {
			t.Error("the generations have no bound")
		}
		close(w.gate)
		synctest.Wait()
		w.wantFile("x", "ccc")
		w.end()
	})
}

func TestLaterDumpsDoNotProlongAWait(t *testing.T) {
	play(t, func(w *world) {
		w.gate = make(chan error)
		w.dump("", "x", 'a', 0, 1, 2)
		calls := []*call{w.begin(func(func()) error { return w.Sync() }), w.begin(func(func()) error { return w.AwaitFile(target("x", 0)) })}
		w.dump("", "x", 'b', 0, 1, 2)
		early := calls[0].returned || calls[1].returned
		if w.publish(nil); early || !calls[0].returned || !calls[1].returned {
			t.Errorf("early: %t; then %+v and %+v", early, calls[0], calls[1])
		}
		w.publish(nil)
		w.wantFile("x", "bbb")
		w.end()
	})
}

func TestADeadNodeFailsItsBlocksAndRegistersNoMore(t *testing.T) {
	play(t, func(w *world) {
		w.dump("", "x", 'a', 0, 2)
		w.open("", "x", 1)
		w.statGate = make(chan bool)
		gate, r := w.statGate, w.request("", "y", 1)
		r.Create = true
		late := w.begin(func(waiting func()) error {
			_, err := w.Register(1, r, waiting)
			return err
		})
		w.NodeDied(1)
		close(gate)
		if synctest.Wait(); late.err == nil {
			t.Error("a dead node is a writer, which would never sign off")
		}
		w.wantFile("x", "")
		w.end("node 1 died while writing it", "node 1 has died")
	})
}

func TestANewLaunchLosesWhatTheLastLeftUnfinished(t *testing.T) {
	play(t, func(w *world) {
		w.gate = make(chan error)
		w.dump("old", "x", 'a', 0, 1, 2)
		w.dump("old", "x", 'b', 0)
		straggler := w.open("old", "x", 1)
		w.dump("new", "x", 'c', 2, 1)
		if err := w.signOff(straggler.write('b', blockSize)); !errors.Is(err, errGone) {
			t.Errorf("the old launch signed off with %v", err)
		}
		if _, err := w.Register(2, w.request("old", "x", 2), ignore); err == nil {
			t.Error("the old launch began another block")
		}
		w.publish(nil)
		w.wantFile("x", "aaa")
		w.dump("new", "x", 'c', 0)
		w.publish(nil)
		w.wantFile("x", "ccc")
		w.end("missing: rank 2", "abandoned", "two launches")
	})
}

func TestASecondTryIsToldFromTheNextDumpByItsBytes(t *testing.T) {
	for next, want := range map[byte]string{'b': "bbb", 'c': "aaa"} {
		play(t, func(w *world) {
			w.dump("", "x", 'a', 0, 1, 2)
			w.dump("", "x", 'b', 0, 1)
			w.check(w.signOff(w.open("", "x", 2).write('b', 3)))
			w.AwaitAll()
			w.dump("", "x", next, 2)
			w.Finish()
			if w.wantFile("x", want); (len(w.reports) > 0) != (next == 'c') {
				t.Errorf("with %c, the reports are %q", next, w.reports)
			}
		})
	}
}

func TestADeletedCheckpointOutlastsThePublishingOfTheNext(t *testing.T) {
	for name, remove := range map[string]func(*world) error{
		"file": func(w *world) error { return w.UnlinkFile(target("1", 0)) },
		"blocks": func(w *world) (err error) {
			for rank := range int64(ranks) {
				err = errors.Join(err, w.Unlink(target("1", rank), ignore))
			}
			return err
		},
	} {
		for outcome, left := range map[error]string{nil: "", unix.ENOSPC: "aaa"} {
			t.Run(fmt.Sprint(name, outcome), func(t *testing.T) {
				play(t, func(w *world) {
					w.dump("", "1", 'a', 0, 1, 2)
					w.AwaitAll()
					w.gate = make(chan error)
					w.dump("", "2", 'b', 0, 1, 2)
					w.check(remove(w))
					w.wantFile("1", "aaa")
					w.publish(outcome)
					w.Finish()
					w.wantFile("1", left)
				})
			})
		}
	}
}

func TestALookSeesWhatHappenedDuringItsStat(t *testing.T) {
	play(t, func(w *world) {
		gate := make(chan bool)
		w.statGate = gate
		var reply LookReply
		c := w.begin(func(waiting func()) (err error) {
			reply, err = w.Look(LookRequest{Target: target("x", 0)}, waiting)
			return err
		})
		w.dump("", "x", 'a', 0, 1, 2)
		w.AwaitAll()
		close(gate)
		if synctest.Wait(); c.err != nil || !reply.Published {
			t.Errorf("got %+v and %v", reply, c.err)
		}
	})
}

func TestOnlyOneOfTwoExclusiveCreatesOrUnlinksSucceeds(t *testing.T) {
	play(t, func(w *world) {
		race := func(do func(waiting func()) error) {
			gate := make(chan bool)
			w.statGate = gate
			a, b := w.begin(do), w.begin(do)
			close(gate)
			if synctest.Wait(); (a.err == nil) == (b.err == nil) {
				t.Errorf("the two gave %v and %v", a.err, b.err)
			}
		}
		race(func(waiting func()) error {
			r := w.request("", "x", 0)
			r.Create, r.Exclusive = true, true
			reply, err := w.Register(0, r, waiting)
			if reply.Exists {
				return unix.EEXIST
			}
			return err
		})
		w.dump("", "y", 'a', 0, 1, 2)
		w.AwaitAll()
		race(func(waiting func()) error { return w.Unlink(target("y", 0), waiting) })
	})
}

func TestSyncAndStatusNameTheRanksThatAreAwaited(t *testing.T) {
	play(t, func(w *world) {
		w.dump("", "x", 'a', 0)
		o := w.open("", "x", 1)
		w.check(w.Sync())
		w.check(w.signOff(o.write('a', 3)))
		const want = "missing: rank 2; short: rank 1 (rank 1: 3 of its 8 bytes were written)"
		if err, all := w.Sync(), w.Unfinished(); err == nil || !strings.HasSuffix(err.Error(), want) || len(all) != 1 || all[0].Waiting != want {
			t.Errorf("sync gave %v, and the status is %+v", err, all)
		}
		w.end(want)
	})
}

func TestRequestsOutsideTheRuleAreRefused(t *testing.T) {
	w := newWorld(t)
	for _, bad := range []Target{{Key{1, "x"}, 0}, target("../x", 0), target("x", ranks), target("x", -2)} {
		if _, err := w.List(bad); !errors.Is(err, unix.EINVAL) {
			t.Errorf("%+v gave %v", bad, err)
		}
	}
	r := w.open("", "x", 0).write('a', blockSize)
	if r.Written = (spans.Set{{0, blockSize + 1}}); !errors.Is(w.signOff(r), unix.EINVAL) {
		t.Error("bytes past the end of a block were taken")
	}
}

// Publish checks that each file is one dump.
func TestFreeRunningRanksThatDeleteLeaveOnlyTheLastDump(t *testing.T) {
	const dumps = 60
	w := newWorld(t)
	var all sync.WaitGroup
	for rank := range int64(ranks) {
		all.Go(func() {
			for dump := range byte(dumps) {
				w.dump("one", "same", 'A'+dump, rank)
				w.dump("one", fmt.Sprint(dump), 'A'+dump, rank)
				if _, err := w.List(target("same", 0)); dump > 0 {
					w.check(errors.Join(err, w.Unlink(target(fmt.Sprint(dump-1), rank), ignore)))
				}
			}
		})
	}
	all.Wait()
	w.end()
	last := strings.Repeat(string(rune('A'+dumps-1)), ranks)
	w.wantFile("same", last)
	w.wantFile(fmt.Sprint(dumps-1), last)
	if len(w.files) != 2 || len(w.rules[0].checkpoints) != 0 {
		t.Errorf("left over: files %q and checkpoints %v", w.files, w.rules[0].checkpoints)
	}
}
