package report

import (
	"cmp"
	"net"
	"net/http"
	"net/http/pprof"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/lexfs/lexfs/internal/exit"
)

// ServeMetrics serves /metrics, and /debug/pprof/ if asked, until stop is called.
// Anyone who can connect may read them, so they name no files, and an addr
// without a host means loopback.
func ServeMetrics(addr string, profiles bool, snapshot func() Node) (stop func(), err error) {
	if addr = strings.TrimSpace(addr); !strings.Contains(addr, ":") {
		addr = ":" + addr
	}
	host, port, err := net.SplitHostPort(addr)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		return nil, exit.Errorf(exit.Usage, "cannot serve metrics at %q: write PORT or HOST:PORT", strings.TrimPrefix(addr, ":"))
	}
	listener, err := net.Listen("tcp", net.JoinHostPort(cmp.Or(host, "127.0.0.1"), port))
	if err != nil {
		return nil, exit.Errorf(exit.Unable, "cannot serve metrics: %w; choose another address", err)
	}
	server := &http.Server{Handler: routes(profiles, snapshot), ReadHeaderTimeout: 10 * time.Second, IdleTimeout: time.Minute}
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = server.Serve(listener) // ends when it is closed
	}()
	return func() {
		_ = server.Close()
		<-done
	}, nil
}

func routes(profiles bool, snapshot func() Node) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(snapshot), collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	if profiles {
		mux.HandleFunc("GET /debug/pprof/", pprof.Index)
		mux.HandleFunc("GET /debug/pprof/profile", pprof.Profile)
		mux.HandleFunc("GET /debug/pprof/trace", pprof.Trace)
	}
	return mux
}

type collector func() Node

// Describe is empty, which lets Collect define the metrics as it goes.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (snapshot collector) Collect(out chan<- prometheus.Metric) {
	n := snapshot()
	// Prometheus itself uses the label "job".
	labels := prometheus.Labels{"lexfs_job": strings.ToValidUTF8(n.Job, "?"), "node": strconv.Itoa(n.Node)}
	total := n.Shuffle.Total
	for _, m := range []struct {
		name, help string
		value      float64
	}{
		{"writes_in_total", "Writes from applications.", float64(total.WritesIn)},
		{"in_bytes_total", "Bytes written by applications.", float64(total.BytesIn)},
		{"writes_out_total", "Writes to the backing.", float64(total.WritesOut)},
		{"out_bytes_total", "Bytes written to the backing.", float64(total.BytesOut)},
		{"partial_flushes_total", "Extents flushed early for want of memory.", float64(total.PartialFlushes)},
		{"spilled_bytes_total", "Bytes that waited in the --spill directory.", float64(total.BytesSpilled)},
		{"reads_total", "Reads from applications.", float64(total.Reads)},
		{"read_bytes_total", "Bytes read by applications.", float64(total.BytesRead)},
		{"loads_total", "Reads from the backing.", float64(total.Loads)},
		{"loaded_bytes_total", "Bytes read from the backing.", float64(total.BytesLoaded)},
		{"sent_bytes_total", "Bytes written to other owners.", float64(total.BytesSent)},
		{"door_bytes_total", "Bytes written or read through the side door.", float64(n.DoorBytes)},
		{"write_seconds_total", "Time inside write calls.", total.Busy.Seconds()},
		{"exchange_seconds_total", "Time waiting for other owners.", total.Exchange.Seconds()},
		{"memory_wait_seconds_total", "Time waiting for memory.", total.MemoryWait.Seconds()},
		{"backing_seconds_total", "Time in calls to the backing.", total.Backing.Seconds()},
		{"memory_budget_bytes", "The value of --memory.", float64(n.Shuffle.Memory)},
		{"memory_used_bytes", "The part of the budget in use.", float64(n.Shuffle.MemoryUsed)},
		{"open_files", "Files open through this node's mount.", float64(n.Shuffle.OpenFiles)},
		{"nodes", "Nodes in the job.", float64(n.Nodes)},
		{"dead_nodes", "Peers that this node has given up on.", float64(len(n.Dead))},
		{"failed_files", "Files whose data may be lost.", float64(len(n.Failures))},
	} {
		kind := prometheus.GaugeValue
		if strings.HasSuffix(m.name, "_total") {
			kind = prometheus.CounterValue
		}
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("lexfs_"+m.name, m.help, nil, labels), kind, m.value)
	}
}
