package semantics

import (
	"bytes"
	"cmp"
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
	"golang.org/x/sys/unix"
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
	case "locked read":
		if err := try(f, unix.F_WRLCK, 0, 0); err != nil {
			return 0, err
		}
		defer func() { err = errors.Join(err, try(f, unix.F_UNLCK, 0, 0)) }()
		fallthrough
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

		if !fits(t, seed, slices.Concat(histories...), filepath.Join(job.Backing, name), cell) {
			undecided++
		}
	}
	if undecided > *seeds/2 {
		t.Errorf("%d of %d histories were too hard to check", undecided, *seeds)
	}
}

// One client writes every other cell, and so comes to write under claims. Now and then, while it goes on, a
// second makes some call near its place from any node, and a third reads there.
func TestBrokenStridesAreLinearizable(t *testing.T) {
	// The orders to try multiply with each call that overlaps the writer's, so a history has few of those.
	const cell, writes, between = 64, 59, 20
	ops := []string{"read", "write", "append", "truncate", "size", "locked read"}
	job, checked := start(t, 3), uint64(0)
	for seed := range *seeds {
		name, began := fmt.Sprint("file", seed), time.Now()
		var files, appenders []*os.File
		for node := range job.Mounts {
			files = append(files, create(t, job.Path(node, name)))
			appenders = append(appenders, open(t, job.Path(node, name), os.O_WRONLY|os.O_APPEND))
		}
		steady, histories := create(t, job.Path(int(seed%3), name)), make([][]porcupine.Operation, 3)
		record := func(client int, c call, f, appender *os.File) (err error) {
			o := porcupine.Operation{ClientId: client, Input: c, Call: int64(time.Since(began))}
			o.Output, err = c.run(f, appender)
			o.Return = int64(time.Since(began))
			histories[client] = append(histories[client], o)
			return err
		}
		places := []chan int{1: make(chan int), 2: make(chan int)}
		together(t, 3, func(client int) (err error) {
			if client == 0 {
				defer close(places[1])
				defer close(places[2])
				for i := 0; i < writes && err == nil; i++ {
					if err = record(0, call{"write", cell, 2 * i, byte(1 + i)}, steady, nil); i%between == between-1 {
						places[1] <- 2 * i
						places[2] <- 2 * i
					}
				}
				return err
			}
			random := rand.New(rand.NewPCG(seed, uint64(client)))
			for place := range places[client] {
				node, c := random.IntN(3), call{"read", cell, place - 4 + random.IntN(10), byte(255 - place/between/2)}
				if client == 1 {
					c.op = ops[(int(seed)/3+place/between/2)%len(ops)]
				}
				err = errors.Join(err, record(client, c, files[node], appenders[node]))
			}
			return err
		})
		for _, f := range slices.Concat(files, appenders, []*os.File{steady}) {
			must(t, f.Close())
		}
		if fits(t, seed, slices.Concat(histories...), filepath.Join(job.Backing, name), cell) {
			checked++
		}
	}
	claimed := job.Total().WritesClaimed
	if t.Logf("%d histories were checked, and %d writes used claims", checked, claimed); checked < *seeds/2 || claimed == 0 {
		t.Error("want half of the histories, and some writes")
	}
}

// fits ends the test unless a history fits the model, with the backing file as what a last client reads.
// It returns false if there are too many orders to try, as there are for a run of appends that nobody read.
func fits(t *testing.T, seed uint64, history []porcupine.Operation, backing string, cell int) bool {
	t.Helper()
	stored, err := os.ReadFile(backing)
	must(t, err)
	now := slices.MaxFunc(history, func(a, b porcupine.Operation) int { return cmp.Compare(a.Return, b.Return) }).Return
	last := func(c call, result int) {
		now += 2
		history = append(history, porcupine.Operation{Input: c, Output: result, Call: now - 1, Return: now})
	}
	last(call{op: "size", cell: cell}, len(stored))
	for at, p := range slices.Collect(slices.Chunk(stored, cell)) {
		last(call{op: "read", cell: cell, at: at}, valueOf(p, cell))
	}
	result, info := porcupine.CheckOperationsVerbose(fileModel, history, 3*time.Second)
	if result == porcupine.Illegal {
		t.Fatalf("seed %d fits no order:\n%s", seed, explain(history, info))
	}
	return result == porcupine.Ok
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
