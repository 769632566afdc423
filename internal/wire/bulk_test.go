package wire

import (
	"bytes"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/lexfs/lexfs/internal/wire/internal/frame"
	"github.com/lexfs/lexfs/internal/wire/wiretest"
)

const smallBuffer, scratchSize = 8 << 10, 128 << 10 // as in package stream

var bulkTest, bulkOther = NewBulk("test.bulk"), NewBulk("test.bulk.other")

func (j job) serve(b *Bulk, handle func(*Transfer) (Reply, error)) {
	for _, e := range j {
		b.Serve(e, handle)
	}
}

type testPipe struct{ r, w int }

func newPipe(t testing.TB, size int) testPipe {
	t.Helper()
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = unix.Close(fds[0]), unix.Close(fds[1]) })
	if _, err := unix.FcntlInt(uintptr(fds[1]), unix.F_SETPIPE_SZ, size); err != nil {
		t.Fatal(err)
	}
	return testPipe{fds[0], fds[1]}
}

// lend puts b's own pages into the pipe.
func (p testPipe) lend(b []byte) {
	if len(b) > 0 {
		v := unix.Iovec{Base: &b[0]}
		v.SetLen(len(b))
		if n, err := unix.Vmsplice(p.w, []unix.Iovec{v}, unix.SPLICE_F_NONBLOCK); n != len(b) {
			panic(fmt.Sprint("vmsplice: ", n, err))
		}
	}
}

// drain moves all that the pipe holds to the start of b.
func (p testPipe) drain(b []byte) int {
	held, _ := unix.IoctlGetUint32(p.r, unix.TIOCINQ)
	if held > 0 {
		_, _ = unix.Read(p.r, b[:min(len(b), int(held))])
	}
	return int(held)
}

// move copies a transfer's payload to or from b, with a mixture of calls that the seed picks.
func move(t *Transfer, b []byte, seed int) (done int, err error) {
	r := rand.New(rand.NewPCG(uint64(seed), 1))
	for style := seed % 3; done < len(b) && err == nil; {
		rest := b[done:]
		if style == 2 {
			rest = rest[:1+r.IntN(len(rest))>>r.IntN(8)]
		}
		var n int
		var short []byte
		switch parts := slices.Collect(slices.Chunk(rest, 100+r.IntN(5000)>>r.IntN(8))); {
		case style == 0 || style == 2 && r.IntN(2) == 0:
			if !t.Fetch {
				n, err = t.Read(parts)
			} else if err = t.Write(parts); err == nil {
				n = len(rest)
			}
		case t.Fetch:
			short, err = t.Room(len(rest))
			n = copy(short, rest)
		default:
			short, err = t.Next(len(rest))
			n = copy(rest, short)
		}
		done += n
	}
	return done, err
}

func TestEveryTransferArrives(t *testing.T) {
	for name, change := range map[string]func(*Config){
		"plain":     nil,
		"encrypted": func(c *Config) { c.Encrypt = true },
		"in memory": func(m *wiretest.Memory) func(*Config) { return func(c *Config) { c.Network = m } }(new(wiretest.Memory)),
	} {
		t.Run(name, func(t *testing.T) {
			j := startJob(t, 2, change)
			large, small := newPipe(t, 1<<20), newPipe(t, 16<<10)
			all, far, near := noise(1, MaxPayload+100), make([]byte, MaxPayload), make([]byte, MaxPayload)
			for i, size := range []int{0, 1, 4608, smallBuffer - 80, smallBuffer, 20_000, scratchSize + 1, 1_000_000, MaxPayload, 9, 8100} {
				for seed := range 6 {
					to, want, head := seed/3, all[seed+i:][:size], all[:[]int{50, 0, smallBuffer - frame.Size, 50, 200_000}[(i+seed)%5]]
					j.serve(bulkTest, func(t *Transfer) (Reply, error) {
						if t.From != 0 || t.Len != size || !bytes.Equal(t.Head, head) {
							return Reply{}, errors.New("wrong request")
						}
						b := far[:size]
						if t.Fetch {
							b = want
						}
						n, err := move(t, b, seed)
						return Reply{int64(n), -7}, err
					})
					check := func(how string, got []byte, r Reply, err error) {
						t.Helper()
						if err != nil || r != (Reply{int64(size), -7}) || !bytes.Equal(got[:size], want) {
							t.Fatalf("%s of %d bytes, seed %d: %v, %v", how, size, seed, r, err)
						}
						clear(got[:size])
					}
					r, err := bulkTest.Send(j[0], to, head, cut(want))
					check("Send", far, r, err)
					r, err = bulkTest.Fetch(j[0], to, head, cut(near[:size]))
					check("Fetch", near, r, err)
					if size < 1<<20 {
						large.lend(all[seed+i:][:size+3])
						r, err = bulkTest.SendPipe(j[0], to, head, large.r, size)
						check("SendPipe", far, r, err)
						if left := large.drain(near); left != 3 {
							t.Fatalf("SendPipe of %d bytes left %d", size, left)
						}
					}
					for _, p := range []testPipe{large, small} {
						piped, r, err := bulkTest.FetchPipe(j[0], to, head, p.w, near[:size])
						if held := p.drain(near); held != piped || piped < min(size, 4096) {
							t.Fatalf("FetchPipe of %d bytes piped %d, and the pipe held %d", size, piped, held)
						}
						check("FetchPipe", near, r, err)
					}
				}
			}
			if s := j[0].Stats(); s.Reconnects > 0 || s.Connections > 3 || s.BytesSent < 3*MaxPayload {
				t.Errorf("%+v", s)
			}
		})
	}
}

func TestHandlersThatStopEarly(t *testing.T) {
	j, p, data := startJob(t, 2, nil), newPipe(t, 1<<20), noise(1, 500_000)
	cause := fmt.Errorf("write \xff%s: %w", strings.Repeat("x", 10_000), syscall.EDQUOT)
	for to := range j {
		for _, stop := range []int{0, 10, 300_000, len(data)} {
			for _, want := range []error{cause, nil} {
				j.serve(bulkTest, func(t *Transfer) (Reply, error) {
					n, _ := move(t, slices.Clone(data[:stop]), stop)
					return Reply{int64(n)}, want
				})
				check := func(how string, r Reply, err error) {
					t.Helper()
					if r[0] != int64(stop) || fmt.Sprint(err) != fmt.Sprint(want) || errors.Is(err, syscall.EDQUOT) != (want != nil) {
						t.Errorf("%s to node %d that stops at %d: %v, %.50v", how, to, stop, r, err)
					}
				}
				r, err := bulkTest.Send(j[0], to, nil, cut(data))
				check("Send", r, err)
				p.lend(data)
				r, err = bulkTest.SendPipe(j[0], to, nil, p.r, len(data))
				check("SendPipe", r, err)
				got := make([]byte, len(data))
				if left := p.drain(got); left > 0 {
					t.Errorf("%d bytes are left in the pipe", left)
				}
				if r, err = bulkTest.Fetch(j[0], to, nil, cut(got)); want != nil || stop%len(data) == 0 {
					check("Fetch", r, err)
				} else if !errors.Is(err, syscall.EIO) {
					t.Errorf("a fetch that was written in part: %v", err)
				}
			}
		}
	}
}

func TestBadTransfersAreRefused(t *testing.T) {
	j, p, big := startJob(t, 2, nil), newPipe(t, 4096), make([]byte, MaxPayload+1)
	j.serve(bulkTest, func(t *Transfer) (Reply, error) { _, err := t.Read(cut(big[:t.Len+1])); return Reply{}, err })
	second := func(_ Reply, err error) error { return err }
	for want, errs := range map[syscall.Errno][]error{
		syscall.EMSGSIZE: {second(bulkTest.Send(j[0], 1, big[:MaxHead+1], nil)), second(bulkTest.Fetch(j[0], 1, nil, cut(big)))},
		syscall.ENOSYS:   {second(bulkOther.Send(j[0], 1, nil, cut(big[1:]))), second(bulkOther.Fetch(j[0], 0, nil, nil))},
		syscall.EINVAL: {
			second(bulkTest.Send(j[0], 2, nil, nil)), second(bulkTest.SendPipe(j[0], 1, nil, p.r, 1)),
			second(bulkTest.Send(j[0], 1, nil, cut(big[:9]))), second(bulkTest.Fetch(j[0], 1, nil, cut(big[:9]))),
		},
	} {
		for i, err := range errs {
			if !errors.Is(err, want) {
				t.Errorf("case %d: got %v, want %v", i, err, want)
			}
		}
	}
}

func TestTransfersDoNotAllocate(t *testing.T) {
	j, p := startJob(t, 2, nil), newPipe(t, 1<<20)
	far, head := slices.Collect(slices.Chunk(make([]byte, 20*4608), 4608)), make([]byte, 50)
	j.serve(bulkTest, func(t *Transfer) (r Reply, err error) {
		if parts := far[:t.Len/4608]; t.Fetch {
			err = t.Write(parts)
		} else {
			_, err = t.Read(parts)
		}
		return r, err
	})
	for to := range j {
		for _, size := range []int{4608, 20 * 4608} {
			near := [][]byte{make([]byte, size)}
			for name, transfer := range map[string]func() (Reply, error){
				"Send":  func() (Reply, error) { return bulkTest.Send(j[0], to, head, near) },
				"Fetch": func() (Reply, error) { return bulkTest.Fetch(j[0], to, head, near) },
				"pipes": func() (Reply, error) {
					piped, _, _ := bulkTest.FetchPipe(j[0], to, head, p.w, near[0])
					return bulkTest.SendPipe(j[0], to, head, p.r, piped)
				},
			} {
				if n := testing.AllocsPerRun(200, func() {
					if _, err := transfer(); err != nil {
						t.Fatal(err)
					}
				}); n > 0 {
					t.Errorf("%s of %d bytes to node %d allocates %v times", name, size, to, n)
				}
			}
		}
	}
}

// Each writer appends to a log of its own, resumes where the reply says, and then reuses its buffer. So a
// repeated, lost or late byte shows.
func TestTransfersSurviveCutConnections(t *testing.T) {
	const writers, rounds, most = 4, 25, 200_000
	for _, way := range []string{"flaky", "relay", "encrypted relay"} {
		t.Run(way, func(t *testing.T) {
			j := startJob(t, 2, func(c *Config) {
				if c.Encrypt = way == "encrypted relay"; way == "flaky" {
					c.Network = wiretest.NewFlaky(1, 3*most)
				}
			})
			if way != "flaky" {
				j.through(t, 0, 1).budget.Store(3 * most)
			}
			var logs [writers][]byte
			var partial atomic.Int32
			var mu [writers]sync.Mutex
			j.serve(bulkTest, func(t *Transfer) (Reply, error) {
				writer, seed := t.Head[0], int(t.Head[1])
				mu[writer].Lock()
				defer mu[writer].Unlock()
				if log := logs[writer]; t.Fetch {
					_, err := move(t, log[len(log)-t.Len:], seed)
					return Reply{}, err
				}
				b := make([]byte, t.Len)
				n, err := move(t, b, seed)
				if logs[writer] = append(logs[writer], b[:n]...); err != nil {
					partial.Add(1)
				}
				return Reply{int64(n)}, nil
			})
			var wg sync.WaitGroup
			for writer := range byte(writers) {
				p := newPipe(t, 256<<10)
				wg.Go(func() {
					r, buffer, want := rand.New(rand.NewPCG(uint64(writer), 0)), make([]byte, most), []byte(nil)
					for round := range byte(rounds) {
						data, head := noise(r.Int(), r.IntN(most)>>r.IntN(3)), []byte{writer, round}
						want = append(want, data...)
						var reply Reply
						var err error
						for rest := buffer[:copy(buffer, data)]; len(rest) > 0 && err == nil; rest = rest[reply[0]:] {
							if writer%2 == 0 {
								reply, err = bulkTest.Send(j[0], 1, head, cut(rest))
								continue
							}
							p.lend(rest)
							if reply, err = bulkTest.SendPipe(j[0], 1, head, p.r, len(rest)); errors.Is(err, ErrNotSent) {
								err = nil
							}
						}
						if clear(buffer); err == nil && writer%2 == 0 {
							_, err = bulkTest.Fetch(j[0], 1, head, cut(buffer[:len(data)]))
						} else if err == nil {
							_, _, err = bulkTest.FetchPipe(j[0], 1, head, p.w, buffer[:len(data)])
							p.drain(buffer)
						}
						if err != nil || !bytes.Equal(buffer[:len(data)], data) {
							t.Errorf("writer %d read back the wrong bytes in round %d: %v", writer, round, err)
							return
						}
					}
					mu[writer].Lock()
					defer mu[writer].Unlock()
					if !bytes.Equal(logs[writer], want) {
						t.Errorf("writer %d sent %d bytes, and its log of %d differs", writer, len(want), len(logs[writer]))
					}
				})
			}
			if wg.Wait(); j[0].Stats().Reconnects < 5 || partial.Load() == 0 {
				t.Errorf("too few cuts to prove anything: %d in a payload, %+v", partial.Load(), j[0].Stats())
			}
		})
	}
}

func TestOneMethodDoesNotQueueBehindAnother(t *testing.T) {
	j, release, data := startJob(t, 2, nil), make(chan struct{}), [][]byte{make([]byte, 1<<20)}
	var blocked atomic.Int32
	j.serve(bulkTest, func(*Transfer) (Reply, error) {
		blocked.Add(1)
		<-release
		return Reply{}, nil
	})
	j.serve(bulkOther, func(t *Transfer) (Reply, error) {
		n, err := move(t, make([]byte, t.Len), 1)
		return Reply{int64(n)}, err
	})
	var wg sync.WaitGroup
	for range 3 * maxConnections {
		wg.Go(func() {
			if _, err := bulkTest.Send(j[0], 1, nil, data); err != nil {
				t.Error(err)
			}
		})
	}
	eventually(t, "the pool is in use", func() bool { return blocked.Load() >= maxConnections })
	if r, err := bulkOther.Send(j[0], 1, nil, data); r[0] != 1<<20 || blocked.Load() != maxConnections {
		t.Errorf("%v, %v, with %d handlers blocked", r, err, blocked.Load())
	}
	close(release)
	wg.Wait()
}

func TestIdleConnectionsAreClosed(t *testing.T) {
	j := startJob(t, 2, nil)
	for _, now := range []int64{idleTicks, 10 * idleTicks} {
		if err := checkSend(j[0], 1, 1); err != nil {
			t.Fatal(err)
		}
		j[0].peer(1).closeIdle(now)
		if open := j[0].peer(1).pools[bulkSink].free[maxConnections-1].conn != nil; open != (now == idleTicks) {
			t.Errorf("open %v at tick %d", open, now)
		}
	}
	if err := checkSend(j[0], 1, 1); err != nil || j[0].Stats().Reconnects > 0 {
		t.Errorf("%v, %+v", err, j[0].Stats())
	}
}
