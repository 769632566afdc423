package coalesce

import (
	"sync"
	"testing"
	"testing/synctest"
)

func TestCallersShareTheNextRunAndNeverTheCurrentOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var g Group[string, int]
		var callers sync.WaitGroup
		runs, proceed := 0, make(chan struct{})
		call := func(want int) {
			callers.Go(func() {
				if got, _ := g.Do("key", func() (int, error) { <-proceed; runs++; return runs, nil }); got != want {
					t.Errorf("got the result of run %d, want that of run %d", got, want)
				}
			})
			synctest.Wait()
		}
		call(1)
		for range 10 {
			call(2)
		}
		if got, _ := g.Do("other", func() (int, error) { return -1, nil }); got != -1 {
			t.Errorf("another key got %d", got)
		}
		close(proceed)
		callers.Wait()
		if runs != 2 || len(g.latest) != 0 {
			t.Errorf("%d runs and %d keys left, want 2 and 0", runs, len(g.latest))
		}
	})
}
