package semantics

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
)

// The model's file is a row of cells, each filled with one value. No cell spans two extents, so every call
// must appear to happen at one moment between its start and its return.
const cells = 8

// Writes past the end are ordered with appends and sizes only within one extent, as docs/semantics.md says.
var mixes = []struct {
	cell int
	ops  []string
}{
	{extent / 256, []string{"write", "write", "read", "read", "read", "size", "append", "truncate"}},
	{extent / 2, []string{"write", "write", "write", "read", "read", "read", "read", "truncate"}},
	{extent / 2, []string{"append", "append", "read", "read", "read", "read", "size", "truncate"}},
}

type call struct {
	op    string
	cell  int
	at    int
	value byte
}

// A read's result is its cell's value, or one of these.
const (
	pastEnd = -1
	torn    = -2
)

var fileModel = porcupine.Model{
	Init: func() any { return "" },
	Step: func(state, input, output any) (bool, any) {
		file, c, result := state.(string), input.(call), output.(int)
		padded := func(n int) string { return file + strings.Repeat("\x00", max(n-len(file), 0)) }
		switch c.op {
		case "write":
			file = padded(c.at + 1)
			return true, file[:c.at] + string([]byte{c.value}) + file[c.at+1:]
		case "append":
			return true, file + string([]byte{c.value})
		case "truncate":
			return true, padded(c.at)[:c.at]
		case "size":
			return result == len(file)*c.cell, file
		}
		return c.at >= len(file) && result == pastEnd || c.at < len(file) && result == int(file[c.at]), file
	},
}

func valueOf(p []byte, cell int) int {
	switch {
	case len(p) == 0:
		return pastEnd
	case len(p) < cell || bytes.Count(p, p[:1]) != cell:
		return torn
	}
	return int(p[0])
}

func (c call) run(f, appender *os.File) (result int, err error) {
	p := bytes.Repeat([]byte{c.value}, c.cell)
	switch c.op {
	case "write":
		_, err = f.WriteAt(p, int64(c.at*c.cell))
	case "append":
		_, err = appender.Write(p)
	case "truncate":
		err = f.Truncate(int64(c.at * c.cell))
	case "size":
		end, err := f.Seek(0, io.SeekEnd)
		return int(end), err
	default:
		n, err := f.ReadAt(p, int64(c.at*c.cell))
		if errors.Is(err, io.EOF) {
			err = nil
		}
		return valueOf(p[:n], c.cell), err
	}
	return 0, err
}

func TestConcurrentCallsAreLinearizable(t *testing.T) {
	const clients, calls = 4, 20
	job, undecided := start(t, 3), uint64(0)
	for seed := range *seeds {
		name, began := fmt.Sprint("file", seed), time.Now()
		now := func() int64 { return int64(time.Since(began)) }
		ops, cell := mixes[seed%3].ops, mixes[seed%3].cell
		histories := make([][]porcupine.Operation, clients)
		together(t, clients, func(client int) error {
			f, err := os.OpenFile(job.Path(client%3, name), os.O_RDWR|os.O_CREATE, 0o644)
			appender, appendErr := os.OpenFile(job.Path(client%3, name), os.O_WRONLY|os.O_APPEND, 0)
			random := rand.New(rand.NewPCG(seed, uint64(client)))
			for i := 0; i < calls && err == nil && appendErr == nil; i++ {
				c := call{ops[random.IntN(len(ops))], cell, random.IntN(cells), byte(1 + client*calls + i)}
				o := porcupine.Operation{ClientId: client, Input: c, Call: now()}
				o.Output, err = c.run(f, appender)
				o.Return = now()
				histories[client] = append(histories[client], o)
			}
			return errors.Join(err, appendErr, f.Close(), appender.Close())
		})

		// What is left in the backing must be what a last client would read.
		history := slices.Concat(histories...)
		stored, err := os.ReadFile(filepath.Join(job.Backing, name))
		must(t, err)
		last := func(c call, result int) {
			history = append(history, porcupine.Operation{ClientId: clients, Input: c, Output: result, Call: now(), Return: now()})
		}
		last(call{op: "size", cell: cell}, len(stored))
		for at, p := range slices.Collect(slices.Chunk(stored, cell)) {
			last(call{op: "read", cell: cell, at: at}, valueOf(p, cell))
		}
		switch result, info := porcupine.CheckOperationsVerbose(fileModel, history, 3*time.Second); result {
		case porcupine.Illegal:
			t.Fatalf("seed %d fits no order:\n%s", seed, explain(history, info))
		case porcupine.Unknown: // a run of appends that nobody read has too many orders to try
			undecided++
		}
	}
	if undecided > *seeds/2 {
		t.Errorf("%d of %d histories were too hard to check", undecided, *seeds)
	}
}

// explain lists the calls round the end of the longest order that fits the model.
func explain(history []porcupine.Operation, info porcupine.LinearizationInfo) string {
	longest := slices.MaxFunc(append(info.PartialLinearizations()[0], nil), func(a, b []int) int { return len(a) - len(b) })
	var text strings.Builder
	show := func(o porcupine.Operation) {
		fmt.Fprintf(&text, "%7d-%7d µs  client %d  %+v = %v\n", o.Call/1000, o.Return/1000, o.ClientId, o.Input, o.Output)
	}
	for _, i := range longest[max(len(longest)-12, 0):] {
		show(history[i])
	}
	text.WriteString("and none of these can come next:\n")
	shown := map[int]bool{}
	for i, o := range history {
		if !slices.Contains(longest, i) && !shown[o.ClientId] {
			shown[o.ClientId] = true
			show(o)
		}
	}
	return text.String()
}
