package wire

import (
	"bytes"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
)

// BenchmarkExchange has each caller send a payload and wait for a short answer, over loopback.
func BenchmarkExchange(b *testing.B) {
	for _, c := range []struct{ size, callers int }{{1 << 20, 4}, {4608, 1}, {4608, 8}} {
		for _, way := range []struct {
			name  string
			start func(b *testing.B, size int) func() func() error
		}{{"tcp", rawCallers}, {"wire", wireCallers(false, false)}, {"wire-read", wireCallers(false, true)}, {"tls", wireCallers(true, false)}} {
			b.Run(fmt.Sprintf("%dB/%d-callers/%s", c.size, c.callers, way.name), func(b *testing.B) {
				newCaller := way.start(b, c.size)
				var wg sync.WaitGroup
				var started atomic.Int64
				b.SetBytes(int64(c.size))
				b.ReportAllocs()
				b.ResetTimer()
				for range c.callers {
					call := newCaller()
					wg.Go(func() {
						for started.Add(1) <= int64(b.N) {
							if err := call(); err != nil {
								b.Error(err)
								return
							}
						}
					})
				}
				wg.Wait()
			})
		}
	}
}

// wireCallers scatters each payload in runs of 4,608 bytes, or gathers it from them.
func wireCallers(encrypt, read bool) func(*testing.B, int) func() func() error {
	return func(b *testing.B, size int) func() func() error {
		j := startJob(b, 2, func(c *Config) { c.Encrypt, c.Receive = encrypt, 32<<20 })
		var far [maxConnections][][]byte
		j.serve(bulkTest, func(t *Transfer) (r Reply, err error) {
			if t.Fetch {
				return r, t.Write(far[t.Head[0]])
			}
			_, err = t.Read(far[t.Head[0]])
			return r, err
		})
		transfer, callers := bulkTest.Send, byte(0)
		if read {
			transfer = bulkTest.Fetch
		}
		return func() func() error {
			head, near := bytes.Repeat([]byte{callers}, 48), [][]byte{noise(0, size)}
			far[callers] = slices.Collect(slices.Chunk(noise(0, size), 4608))
			callers++
			return func() error {
				_, err := transfer(j[0], 1, head, near)
				return err
			}
		}
	}
}

func BenchmarkCall(b *testing.B) {
	for to, name := range []string{"self", "peer"} {
		b.Run(name, func(b *testing.B) {
			j, req := startJob(b, 2, nil), noise(0, 48)
			b.ReportAllocs()
			for b.Loop() {
				if _, err := methodEcho.Call(j[0], to, req); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// rawCallers gives each caller a TCP connection of its own.
func rawCallers(b *testing.B, size int) func() func() error {
	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		b.Fatal(err)
	}
	b.Cleanup(func() { port.Close() })
	return func() func() error {
		near, err := net.Dial("tcp", port.Addr().String())
		if err != nil {
			b.Fatal(err)
		}
		b.Cleanup(func() { near.Close() })
		far, err := port.Accept()
		if err != nil {
			b.Fatal(err)
		}
		go func() {
			defer far.Close()
			for buf := make([]byte, size); ; _, _ = far.Write(buf[:1]) {
				if _, err := io.ReadFull(far, buf); err != nil {
					return
				}
			}
		}()
		payload := noise(0, size)
		return func() error {
			if _, err := near.Write(payload); err != nil {
				return err
			}
			_, err := near.Read(payload[:1])
			return err
		}
	}
}
