package expiry

import (
	"io"
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/kubeletca/kubelet-ca/internal/text"
)

// WritePrometheus writes the report as gauges, for node-exporter's textfile collector.
func (r *Report) WritePrometheus(w io.Writer) error {
	registry := prometheus.NewRegistry()
	gauge := func(name, help string, labels ...string) func(float64, ...string) {
		vec := prometheus.NewGaugeVec(prometheus.GaugeOpts{Namespace: "kubelet_ca", Subsystem: "host", Name: name, Help: help}, labels)
		registry.MustRegister(vec)
		return func(value float64, values ...string) {
			// The format would let a terminal's escapes through, and the client panics on invalid UTF-8.
			safe := make([]string, len(values))
			for i, v := range values {
				safe[i] = text.Printable(v)
			}
			vec.WithLabelValues(safe...).Set(value)
		}
	}
	gauge("info", "What the host was recognised as.", "kind", "layout")(1, string(r.Host.Kind), string(r.Host.Layout))
	gauge("check_ok", "1 if the check found a certificate and no row failed.")(oneIf(r.OK))
	gauge("check_timestamp_seconds", "When the check ran.")(float64(r.CheckedAt.Unix()))
	gauge("check_warnings", "How many reasons there are why the search may have been incomplete.")(float64(len(r.Warnings)))

	// What can change is kept to the info series, so that the others live through a renewal.
	identity := []string{"name", "type", "path"}
	expiration := gauge("certificate_expiration_timestamp_seconds", "When a certificate that is in use expires.", identity...)
	ok := gauge("certificate_ok", "1 if the row passes the check.", identity...)
	info := gauge("certificate_info", "The details of a row.",
		slices.Concat(identity, []string{"status", "subject", "ca", "externally_managed", "self_signed", "outlives_ca"})...)
	for _, row := range r.rows() {
		labels := []string{row.Name, "certificate", row.Path}
		if row.authority {
			labels[1] = "ca"
		}
		if row.ExpirationDate != nil && row.Status != Unused {
			expiration(float64(row.ExpirationDate.Unix()), labels...)
		}
		ok(oneIf(row.Status.passes()), labels...)
		info(1, append(labels, string(row.Status), row.Subject, row.CAName,
			strconv.FormatBool(row.ExternallyManaged), strconv.FormatBool(row.SelfSigned), strconv.FormatBool(row.OutlivesCA))...)
	}

	families, err := registry.Gather()
	if err != nil {
		return err
	}
	for _, family := range families {
		if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
			return err
		}
	}
	return nil
}

func oneIf(condition bool) float64 {
	if condition {
		return 1
	}
	return 0
}
