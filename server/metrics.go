package server

import "github.com/prometheus/client_golang/prometheus"

// updateKeysetMetrics never resets the vector, so that no scrape finds it empty.
func (s *Server) updateKeysetMetrics() {
	keys, m := s.keeper.Current(), s.metrics
	if keys == nil {
		return
	}
	m.Revision.Set(float64(keys.Revision))
	current := map[[2]string]bool{}
	for _, ca := range keys.Trusted() {
		current[[2]string{string(ca.ID), string(ca.State)}] = true
		m.CAExpiry.WithLabelValues(string(ca.ID), string(ca.State)).Set(float64(ca.NotAfter().Unix()))
	}
	for series := range s.caSeries {
		if !current[series] {
			m.CAExpiry.Delete(prometheus.Labels{"id": series[0], "state": series[1]})
		}
	}
	s.caSeries = current
}
