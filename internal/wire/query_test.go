package wire

import (
	"bytes"
	"errors"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/lexfs/lexfs/internal/wire/wiretest"
)

var queryTest = NewQuery[int, []byte]("test.query")

func TestFrequentQueriesGoAsFetchesWithTheSameAnswers(t *testing.T) {
	var calls atomic.Int64
	network := wiretest.NewFlaky(1, 32<<10)
	j := startJob(t, 2, func(c *Config) {
		c.Network = network
		c.Trace = func(_ int, method string) {
			if method == queryTest.name {
				calls.Add(1)
			}
		}
	})
	queryTest.Serve(j[1], func(_, n int) ([]byte, error) {
		if n%100 == 99 {
			return nil, syscall.ENOSPC
		}
		return noise(n, n), nil
	})
	want := int64(manyQueries)
	for n := range shortReply + 20 {
		got, err := queryTest.Call(j[0], 1, n)
		if n%100 == 99 && !errors.Is(err, syscall.ENOSPC) || n%100 != 99 && (err != nil || !bytes.Equal(got, noise(n, n))) {
			t.Fatalf("query %d gave %d bytes and %v", n, len(got), err)
		}
		if encoded, _ := encode(got); len(encoded) > shortReply {
			want++
		}
	}
	if calls.Load() != want || network.Cuts() == 0 {
		t.Errorf("%d calls over %d lost connections, want %d over some", calls.Load(), network.Cuts(), want)
	}
}
