package ranks

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/gob"
	"errors"
	"strings"

	"github.com/lexfs/lexfs/internal/benchmark/watch"
)

// Watch has each rank watch the roots that it is given, if any, until stop.
func (g *Group) Watch(ctx context.Context, roots func(rank int) []string) (stop func() ([]watch.Log, error), err error) {
	_, err = g.Do(ctx, startWatch, Raw, func(rank int) string { return pack(roots(rank)) })
	return func() ([]watch.Log, error) {
		span, err := g.Do(ctx, stopWatch, Raw, func(int) string { return "" })
		logs := make([]watch.Log, len(span.replies))
		for i, reply := range span.replies {
			err = errors.Join(err, unpack(reply, &logs[i]))
		}
		return logs, err
	}, err
}

func (w *worker) startWatch(packed string) error {
	var roots []string
	err := unpack(packed, &roots)
	if err == nil && len(roots) > 0 {
		w.watcher = watch.Start(roots)
	}
	return err
}

func (w *worker) stopWatch() error {
	if w.watcher != nil {
		w.watcher, w.reply = nil, " "+pack(w.watcher.Stop())
	}
	return nil
}

// pack makes one word of a value. Unlike JSON, it keeps names that are not UTF-8.
func pack(value any) string {
	var packed bytes.Buffer
	_ = gob.NewEncoder(&packed).Encode(value) // strings and numbers always encode
	return base64.StdEncoding.EncodeToString(packed.Bytes())
}

func unpack(packed string, value any) error {
	return gob.NewDecoder(base64.NewDecoder(base64.StdEncoding, strings.NewReader(packed))).Decode(value)
}
