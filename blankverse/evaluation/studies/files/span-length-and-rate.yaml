# How much should span corruption hide, and in what lengths? (Raffel et al., 2020, tables 6 and 7)
extends: t5-tiny
arms:
  usual: {objective: {density: 0.15, mean_span: 3}}
  length-2: {objective: {density: 0.15, mean_span: 2}}
  length-5: {objective: {density: 0.15, mean_span: 5}}
  length-10: {objective: {density: 0.15, mean_span: 10}}
  rate-10: {objective: {density: 0.1, mean_span: 3}}
  rate-25: {objective: {density: 0.25, mean_span: 3}}
  rate-50: {objective: {density: 0.5, mean_span: 3}}
flops: 1e13
